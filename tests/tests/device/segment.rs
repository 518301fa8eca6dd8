#![allow(clippy::single_range_in_vec_init, reason = "runs are lists of ranges")]

use pageloom::{Allocator, Device, ErrorKind, ExpandableSegment, Result};
use pageloom_tests::MIB;

crate::tests![
    it_reserves_nine_eighths_of_the_device,
    map_rounds_outward_and_unmap_inward,
    contents_stay_while_it_grows,
    the_smallest_pages_work,
    bad_ranges_change_nothing,
    it_shares_an_allocators_cap,
];

const PAGE: usize = 4 * MIB;

fn segment(device: &Device) -> Result<ExpandableSegment> {
    ExpandableSegment::builder(device).page_bytes(PAGE).capacity_bytes(16 * PAGE - 1).build()
}

fn it_reserves_nine_eighths_of_the_device(device: &Device) -> Result<()> {
    let mut segment = ExpandableSegment::new(device)?;
    let wanted = device.total_bytes() + device.total_bytes() / 8;
    assert_eq!(segment.capacity_bytes(), wanted.next_multiple_of(segment.page_bytes()));
    assert_eq!(segment.map(0..wanted).unwrap_err().kind(), ErrorKind::OutOfMemory);
    segment.map(wanted - 1..wanted)?;
    assert_eq!(segment.mapped_bytes(), segment.page_bytes());
    Ok(())
}

fn map_rounds_outward_and_unmap_inward(device: &Device) -> Result<()> {
    let mut segment = segment(device)?;
    assert_eq!(segment.map(PAGE - 1..PAGE + 1)?, 0..2 * PAGE);
    assert_eq!(segment.map(3 * PAGE..6 * PAGE)?, 3 * PAGE..6 * PAGE);
    assert_eq!(segment.map(9 * PAGE + 1..9 * PAGE + 1)?.len(), 0);
    assert_eq!(segment.mapped_runs(), [0..2 * PAGE, 3 * PAGE..6 * PAGE]);

    assert_eq!(segment.unmap(1..2 * PAGE - 1)?, []);
    assert_eq!(segment.unmap(1..5 * PAGE + 1)?, [PAGE..2 * PAGE, 3 * PAGE..5 * PAGE]);
    assert_eq!(segment.mapped_runs(), [0..PAGE, 5 * PAGE..6 * PAGE]);
    assert_eq!(segment.unmap(PAGE..16 * PAGE)?, [5 * PAGE..6 * PAGE]);
    assert_eq!(segment.mapped_runs(), [0..PAGE]);
    Ok(())
}

fn contents_stay_while_it_grows(device: &Device) -> Result<()> {
    let mut segment = segment(device)?;
    for page in 1..8 {
        segment.map(0..page * PAGE + 2)?;
        segment.write(page * PAGE - 2, &[page as u8; 4])?;
    }
    for page in 1..8 {
        assert_eq!(segment.read_to_vec(page * PAGE - 2..page * PAGE + 2)?, [page as u8; 4]);
    }
    Ok(())
}

fn the_smallest_pages_work(device: &Device) -> Result<()> {
    let page = device.granularity_for(1)?.minimum;
    let mut segment =
        ExpandableSegment::builder(device).page_bytes(page).capacity_bytes(33 * page).build()?;
    assert_eq!(segment.map(31 * page..33 * page)?.len(), 2 * page);
    segment.write(32 * page - 2, b"seam")?;
    assert_eq!(segment.read_to_vec(32 * page - 2..32 * page + 2)?, b"seam");
    Ok(())
}

#[allow(clippy::reversed_empty_ranges)]
fn bad_ranges_change_nothing(device: &Device) -> Result<()> {
    let mut segment = segment(device)?;
    segment.map(0..PAGE)?;
    let refusals = [
        segment.map(0..16 * PAGE + 1).err(),
        segment.map(usize::MAX - 1..usize::MAX).err(),
        segment.map(9..1).err(),
        segment.unmap(0..usize::MAX).err(),
        segment.write(PAGE - 1, b"ab").err(),
        segment.read_to_vec(PAGE..PAGE + 1).err(),
        ExpandableSegment::builder(device).page_bytes(1000).build().err(),
        ExpandableSegment::builder(device).capacity_bytes(0).build().err(),
    ];
    assert_eq!(
        refusals.map(|error| error.map(|error| error.kind())),
        [Some(ErrorKind::InvalidArgument); 8]
    );
    assert_eq!(segment.mapped_runs(), [0..PAGE]);
    Ok(())
}

fn it_shares_an_allocators_cap(device: &Device) -> Result<()> {
    let (allocator, stream) =
        (Allocator::builder(device).cap_bytes(8 * PAGE).build()?, device.create_stream()?);
    let mut segment = ExpandableSegment::builder(device)
        .page_bytes(PAGE)
        .capacity_bytes(16 * PAGE)
        .pages_from(&allocator)
        .build()?;
    let block = allocator.allocate(6 * PAGE, &stream)?;
    assert_eq!(segment.map(0..3 * PAGE).unwrap_err().kind(), ErrorKind::OutOfMemory);
    assert_eq!((segment.mapped_bytes(), allocator.stats().held_bytes), (0, 6 * PAGE));

    drop(block);
    segment.map(0..8 * PAGE)?;
    assert_eq!(allocator.allocate(1, &stream).unwrap_err().kind(), ErrorKind::OutOfMemory);
    drop(segment);
    assert_eq!(allocator.allocate(8 * PAGE, &stream)?.len(), 8 * PAGE);
    allocator.audit()
}
