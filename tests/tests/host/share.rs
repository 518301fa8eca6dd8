//! Exports and imports, within one process. The tests of the Python package have several.

use pageloom::hal::Access;
use pageloom::resource::Resource;
use pageloom::share::{Import, ShareableResource, Ticket, export_in_place};
use pageloom::{Allocation, Allocator, Contents, ErrorKind, Tag};
use pageloom_tests::{Call, MIB, Rig, Spy, eventually, sleep};

struct Sides {
    rig: Rig,
    allocator: Allocator<Spy>,
    shareable: ShareableResource<Spy>,
}

impl Sides {
    fn new() -> Self {
        let rig = Rig::new(true);
        let allocator = rig.allocator(8192).build().unwrap();
        Self { shareable: ShareableResource::under(&allocator).unwrap(), allocator, rig }
    }

    fn block(&self, len: usize) -> Allocation<Spy> {
        let stream = self.rig.device.create_stream().unwrap();
        Resource::new(self.shareable.clone()).allocate(len, &stream).unwrap()
    }

    fn refusal(&self, ticket: &Ticket, access: Access) -> String {
        Import::open(&self.allocator, ticket, access).unwrap_err().to_string()
    }
}

#[test]
fn memory_is_held_until_the_last_importer_lets_go() {
    let sides = Sides::new();
    let (mut block, held) = (sides.block(3 * MIB), || sides.allocator.stats().held_bytes);
    block.write(0, b"weft").unwrap();
    sides.rig.spy.take_calls();
    let export = || sides.shareable.export(block.address(), Access::ReadWrite).unwrap();
    let open = |ticket| Import::open(&sides.allocator, &ticket, Access::ReadWrite).unwrap();
    let (first, second) = (open(export()), open(export()));
    let imports = sides.rig.spy.take_calls().into_iter().filter(|call| *call == Call::Import);
    assert_eq!((first.address(), imports.count()), (second.address(), 1));

    drop((block, first));
    sides.block(3 * MIB).write(0, b"next").unwrap();
    sides.allocator.trim().unwrap();
    assert_eq!((held(), second.read_to_vec(0..4).unwrap()), (4 * MIB, b"weft".to_vec()));
    drop(second);
    eventually(|| held() == 0);
}

#[test]
fn a_ticket_for_one_importer_outlives_the_block() {
    let sides = Sides::new();
    let mut block = sides.block(10);
    block.write(0, b"weft").unwrap();
    let ticket = sides.shareable.export_once(block.address(), Access::Read).unwrap();
    drop(block);
    assert!(sides.refusal(&ticket, Access::ReadWrite).contains("for reading alone"));

    let import = Import::open(&sides.allocator, &ticket, Access::Read).unwrap();
    assert_eq!(import.read_to_vec(0..4).unwrap(), b"weft");
    assert!(import.write(0, b"warp").is_err() && import.read_to_vec(0..11).is_err());
    drop(import);
    assert!(sides.refusal(&ticket, Access::Read).contains("used up"));
    eventually(|| sides.allocator.stats().held_bytes == 0);
}

#[test]
fn a_bad_ticket_or_block_is_refused() {
    let sides = Sides::new();
    let block = sides.block(10);
    let text = sides.shareable.export(block.address(), Access::Read).unwrap().to_string();
    let with = |index: usize, value| {
        let mut fields: Vec<_> = text.split(':').collect();
        fields[index] = value;
        fields.join(":").parse::<Ticket>()
    };
    assert!(with(0, "other").is_err() && with(3, "-1").is_err() && with(5, "x").is_err());
    assert!(sides.refusal(&with(1, "cuda").unwrap(), Access::Read).contains("cuda backend"));
    assert!(sides.refusal(&with(2, "1").unwrap(), Access::Read).contains("exporter has ended"));
    let error = sides.shareable.export(block.address() + 512, Access::Read).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
}

#[test]
fn a_ticket_is_refused_on_another_device_and_names_its_own() -> pageloom::Result<()> {
    let rig = Rig::with(pageloom::backends::HostBackend::builder().device_count(2));
    let device = pageloom::Device::open(rig.spy.clone(), 1)?;
    let (right, wrong) = (Allocator::new(&device)?, Allocator::new(&rig.device)?);
    let shareable = ShareableResource::under(&right)?;
    let block = Resource::new(shareable.clone()).allocate(10, &device.create_stream()?)?;
    let ticket: Ticket =
        shareable.export_once(block.address(), Access::Read)?.to_string().parse()?;

    let refusal = Import::open(&wrong, &ticket, Access::Read).unwrap_err().to_string();
    assert!(refusal.contains("on spy device 1, not on spy device 0"), "{refusal}");
    Import::open(&right, &ticket, Access::Read).map(drop)
}

#[test]
fn a_ticket_that_names_no_device_still_opens() {
    let sides = Sides::new();
    let block = sides.block(10);
    let text = sides.shareable.export(block.address(), Access::Read).unwrap().to_string();
    let old = text.split(':').take(6).collect::<Vec<_>>().join(":");
    let ticket: Ticket = old.parse().unwrap();
    assert_eq!(ticket.to_string(), old);
    assert_eq!(Import::open(&sides.allocator, &ticket, Access::Read).unwrap().len(), 10);
}

/// Signs `block`, reads it through a new import, and returns how many pages that has imported.
fn pages_imported_for(
    rig: &Rig,
    allocator: &Allocator<Spy>,
    block: &mut Allocation<Spy>,
    byte: u8,
) -> usize {
    let last = block.len() - 1;
    block.write(0, &[byte]).and_then(|()| block.write(last, &[byte])).unwrap();
    rig.spy.take_calls();
    let ticket = export_in_place(allocator, block.address(), Access::Read).unwrap();
    let import = Import::open(allocator, &ticket, Access::Read).unwrap();
    assert_eq!([0, last].map(|at| import.read_to_vec(at..at + 1).unwrap()[0]), [byte; 2]);
    rig.spy.take_calls().into_iter().filter(|call| *call == Call::Import).count()
}

#[test]
fn an_importer_maps_a_page_once_and_never_keeps_one_that_was_released() {
    let rig = Rig::new(true);
    let (allocator, stream) =
        (rig.allocator(64).exportable(true).build().unwrap(), rig.device.create_stream().unwrap());
    let tag = Tag::new(&allocator);
    let mut block = tag.allocate(6 * MIB, &stream).unwrap();
    assert_eq!([1, 2].map(|byte| pages_imported_for(&rig, &allocator, &mut block, byte)), [3, 0]);

    sleep(&tag, Contents::Save).unwrap();
    assert_eq!(rig.spy.outstanding().mappings.len(), 0, "a kept page has outlasted the sleep");
    tag.wake().unwrap();
    assert_eq!(pages_imported_for(&rig, &allocator, &mut block, 3), 3);
    drop(block);
    allocator.trim().unwrap();
    assert_eq!(rig.spy.outstanding().mappings.len(), 0, "a kept page has outlasted the trim");
}

#[test]
fn an_importer_sees_each_new_block_while_pages_move_between_addresses() {
    for aliasing in [true, false] {
        let (rig, mut random) = (Rig::new(aliasing), fastrand::Rng::with_seed(5));
        let allocator = rig.allocator(200).exportable(true).max_slack(0.0).build().unwrap();
        let (stream, mut blocks, mut imported) =
            (rig.device.create_stream().unwrap(), Vec::new(), Vec::new());
        for byte in 0..=255 {
            if blocks.len() > 4 {
                blocks.swap_remove(random.usize(..blocks.len()));
            }
            let len = [MIB / 2, 3 * MIB, 9 * MIB, 30 * MIB, 66 * MIB][random.usize(..5)];
            if let Ok(mut block) = allocator.allocate(len, &stream) {
                imported.push(pages_imported_for(&rig, &allocator, &mut block, byte));
                blocks.push(block);
            }
        }
        assert!(allocator.stats().moved_page_count > 0 && imported.contains(&0));
        drop((blocks, allocator));
        eventually(|| rig.spy.outstanding().mappings.is_empty());
    }
}
