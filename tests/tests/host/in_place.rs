//! Blocks that are exported where they lie, within one process. The tests with PyTorch have several.

use pageloom::hal::{Access, Location};
use pageloom::resource::{PoolResource, Resource, WholeResource};
use pageloom::share::{Import, Ticket, export_in_place, send_in_place};
use pageloom::{Allocation, Allocator, Contents, ErrorKind, FixedPool, Result, Stream, Tag};
use pageloom_tests::{Call, MIB, Outstanding, Rig, Spy, eventually, move_to, scatter, sleep};

struct Sides {
    exporter: Allocator<Spy>,
    importer: Allocator<Spy>,
    stream: Stream<Spy>,
    rig: Rig,
}

impl Sides {
    fn new(cap_mib: usize) -> Self {
        let rig = Rig::new(true);
        let exporter = rig.allocator(cap_mib).exportable(true).build().unwrap();
        let (importer, stream) =
            (Allocator::new(&rig.device).unwrap(), rig.device.create_stream().unwrap());
        Self { exporter, importer, stream, rig }
    }

    fn block(&self, len: usize, byte: u8) -> Allocation<Spy> {
        filled(self.exporter.allocate(len, &self.stream), byte)
    }

    fn export(&self, block: &Allocation<Spy>) -> Ticket {
        let ticket = export_in_place(&self.exporter, block.address(), Access::ReadWrite);
        ticket.unwrap().to_string().parse().unwrap()
    }

    fn open(&self, ticket: &Ticket) -> Result<Import<Spy>> {
        Import::open(&self.importer, ticket, Access::ReadWrite)
    }

    fn held_after_a_trim(&self) -> usize {
        self.exporter.trim().unwrap();
        self.exporter.stats().held_bytes
    }
}

fn filled(block: Result<Allocation<Spy>>, byte: u8) -> Allocation<Spy> {
    let mut block = block.unwrap();
    block.write(0, &vec![byte; block.len()]).unwrap();
    block
}

fn is_all(import: &Import<Spy>, byte: u8) -> bool {
    import.read_to_vec(0..import.len()).unwrap() == vec![byte; import.len()]
}

#[test]
fn neighbours_are_not_copied_and_each_page_is_mapped_once() {
    let sides = Sides::new(64);
    let lens = [0, 100, 70_000, 3 * MIB + 512, 2 * MIB, 5 * MIB - 7, MIB + 1];
    let blocks: Vec<_> = (1..).zip(lens).map(|(byte, len)| sides.block(len, byte)).collect();
    let before = sides.exporter.stats();
    sides.rig.spy.take_calls();
    let mut imports: Vec<_> =
        blocks.iter().rev().map(|block| sides.open(&sides.export(block)).unwrap()).collect();
    let calls = sides.rig.spy.take_calls();
    assert_eq!(calls.iter().filter(|call| **call == Call::Import).count(), before.page_count);
    assert_eq!(sides.exporter.stats().created_bytes, before.created_bytes);

    imports[1].write(5 * MIB - 11, b"weft").unwrap();
    assert_eq!(blocks[5].read_to_vec(5 * MIB - 11..5 * MIB - 7).unwrap(), b"weft");
    drop(imports.remove(1));
    assert!([7, 5, 4, 3, 2, 1].iter().zip(&imports).all(|(&byte, import)| is_all(import, byte)));
    let Sides { exporter, importer, stream, rig } = sides;
    drop((imports, blocks, exporter, importer, stream));
    eventually(|| rig.spy.outstanding() == Outstanding::default());
}

#[test]
fn a_freed_block_is_not_reused_until_the_last_importer_lets_go() {
    let sides = Sides::new(8);
    let block = sides.block(6 * MIB, 1);
    let ticket = sides.export(&block);
    let first = sides.open(&ticket).unwrap();
    drop(block);
    let refusal = sides.exporter.allocate(6 * MIB, &sides.stream).unwrap_err();
    assert!(refusal.kind() == ErrorKind::OutOfMemory && refusal.to_string().contains("importer"));
    let other = Allocator::new(&sides.rig.device).unwrap();
    let second = Import::open(&other, &ticket, Access::Read).unwrap();
    drop((first, sides.block(2 * MIB, 2)));
    assert!(sides.held_after_a_trim() == 6 * MIB && is_all(&second, 1));

    // No wait comes between the release and the request.
    drop(second);
    drop(sides.block(8 * MIB, 3));
    assert!(sides.open(&ticket).unwrap_err().to_string().contains("was freed"));
}

#[test]
fn only_a_send_keeps_a_block_that_nobody_has_opened() {
    let sides = Sides::new(64);
    let (exported, sent) = (sides.block(4 * MIB, 1), sides.block(6 * MIB, 2));
    let tickets = [
        sides.export(&exported),
        send_in_place(&sides.exporter, sent.address(), Access::ReadWrite).unwrap(),
    ];
    drop((exported, sent));
    assert_eq!(sides.held_after_a_trim(), 6 * MIB);
    let _next = sides.block(4 * MIB, 3);
    assert!(sides.open(&tickets[0]).is_err() && is_all(&sides.open(&tickets[1]).unwrap(), 2));
    assert_eq!(sides.held_after_a_trim(), 4 * MIB);
}

#[test]
fn a_block_in_a_view_a_fixed_pool_or_a_chunk_is_exported_too() -> Result<()> {
    let sides = Sides::new(24);
    let kept = scatter(&sides.exporter, &sides.stream, 6, 4 * MIB);
    let in_a_view = sides.block(8 * MIB, 1);
    assert!(sides.exporter.stats().spare_mapping_count > 0);
    drop(kept);
    let fixed = FixedPool::new(&sides.exporter);
    let cutting = Resource::new(PoolResource::builder(sides.exporter.clone()).build()?);
    let blocks = [
        in_a_view,
        filled(fixed.allocate(3 * MIB, &sides.stream), 2),
        filled(cutting.allocate(1000, &sides.stream), 3),
    ];
    let imports = blocks.each_ref().map(|block| sides.open(&sides.export(block)).unwrap());
    drop(blocks);
    let _next = [
        sides.block(2 * MIB, 9),
        filled(fixed.allocate(3 * MIB, &sides.stream), 9),
        filled(cutting.allocate(1000, &sides.stream), 9),
    ];
    assert!((1..).zip(&imports).all(|(byte, import)| is_all(import, byte)));
    Ok(())
}

#[test]
fn a_tag_sleeps_once_its_importers_have_let_go() -> Result<()> {
    let sides = Sides::new(64);
    let tag = Tag::new(&sides.exporter);
    let block = filled(tag.allocate(5 * MIB, &sides.stream), 1);
    let ticket = sides.export(&block);
    for _ in 0..50 {
        let import = sides.open(&ticket)?;
        assert!(is_all(&import, 1));
        assert!(sleep(&tag, Contents::Save).unwrap_err().to_string().contains("still maps it"));
        drop(import);
        sleep(&tag, Contents::Save)?;
        assert!(sides.open(&ticket).unwrap_err().to_string().contains("asleep"));
        tag.wake()?;
    }
    Ok(())
}

#[test]
fn an_import_that_ends_during_a_capture_keeps_its_block_until_it_is_unmapped() -> Result<()> {
    let sides = Sides::new(64);
    let block = sides.block(4 * MIB, 1);
    let import = sides.open(&sides.export(&block))?;
    let capture = sides.importer.announce_capture()?;
    drop((block, import, capture));
    assert_eq!(sides.held_after_a_trim(), 4 * MIB);
    sides.importer.trim()?;
    assert_eq!(sides.held_after_a_trim(), 0);
    Ok(())
}

#[test]
fn a_failure_at_each_call_of_an_import_leaves_the_block_to_its_exporter() {
    for failing in 0.. {
        let sides = Sides::new(64);
        let block = sides.block(5 * MIB, 1);
        let ticket = sides.export(&block);
        sides.rig.spy.fail(ErrorKind::Other, move |number, _| number == failing);
        let first = sides.open(&ticket);
        sides.rig.spy.clear_hook();
        assert!(is_all(&sides.open(&ticket).unwrap(), 1));
        let has_passed = first.is_ok();
        drop((first, block));
        assert_eq!((sides.held_after_a_trim(), sides.rig.spy.outstanding().memories), (0, 0));
        if has_passed {
            return assert!(failing >= 12, "{failing}");
        }
    }
}

#[test]
fn a_block_that_cannot_be_exported_is_told_why() -> Result<()> {
    let sides = Sides::new(64);
    let refusal =
        |allocator, address| export_in_place(allocator, address, Access::Read).unwrap_err();
    let block = sides.block(1024, 1);
    assert_eq!(refusal(&sides.exporter, block.address() + 512).kind(), ErrorKind::InvalidArgument);

    let unexportable = sides.importer.allocate(1, &sides.stream)?;
    let whole = Resource::new(WholeResource::under(&sides.exporter)).allocate(1, &sides.stream)?;
    let import = sides.open(&sides.export(&block))?;
    for (allocator, address, words) in [
        (&sides.importer, unexportable.address(), "exportable=true"),
        (&sides.exporter, whole.address(), "memory of its own"),
        (&sides.importer, import.address(), "another process's"),
    ] {
        let error = refusal(allocator, address);
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(words));
    }
    Ok(())
}

impl Sides {
    /// Sends a block of `tag` that is full of sevens, and frees it.
    fn send(&self, tag: &Tag<Spy>) -> Ticket {
        let block = filled(tag.allocate(3 * MIB, &self.stream), 7);
        send_in_place(&self.exporter, block.address(), Access::ReadWrite).unwrap()
    }
}

#[test]
fn a_sleep_that_drops_a_tags_contents_saves_a_block_that_is_on_its_way() -> Result<()> {
    let sides = Sides::new(64);
    let tag = Tag::new(&sides.exporter);
    let ticket = sides.send(&tag);
    sleep(&tag, Contents::Drop)?;
    assert_eq!(sides.exporter.stats().held_bytes, 0);
    assert!(sides.open(&ticket).unwrap_err().to_string().contains("asleep"));
    tag.wake()?;
    assert!(is_all(&sides.open(&ticket)?, 7));
    Ok(())
}

#[test]
fn a_ticket_stays_good_while_its_tag_is_on_the_host() -> Result<()> {
    let sides = Sides::new(64);
    let tag = Tag::new(&sides.exporter);
    let ticket = sides.send(&tag);
    move_to(&tag, Location::Host)?;
    assert!(sides.open(&ticket).unwrap_err().to_string().contains("lives on the host"));
    move_to(&tag, Location::Device)?;
    assert!(is_all(&sides.open(&ticket)?, 7));
    Ok(())
}

#[test]
fn a_ticket_stays_good_after_a_failure_at_each_call_of_its_import() {
    let fails_at = |failing| {
        let sides = Sides::new(64);
        let ticket = sides.send(&Tag::new(&sides.exporter));
        sides.rig.spy.fail(ErrorKind::Other, move |number, _| number == failing);
        let first = sides.open(&ticket);
        sides.rig.spy.clear_hook();
        assert_eq!(sides.held_after_a_trim(), 4 * MIB, "call {failing}");
        let has_failed = first.is_err();
        assert!(is_all(&first.or_else(|_| sides.open(&ticket)).unwrap(), 7), "call {failing}");
        assert_eq!(sides.held_after_a_trim(), 0, "call {failing}");
        has_failed
    };
    assert!((0..).take_while(|&failing| fails_at(failing)).count() >= 8);
}

#[test]
fn a_withdrawn_ticket_keeps_no_block() {
    let sides = Sides::new(64);
    let ticket = sides.send(&Tag::new(&sides.exporter));
    assert_eq!(sides.held_after_a_trim(), 4 * MIB);
    ticket.withdraw();
    assert_eq!(sides.held_after_a_trim(), 0);
    assert!(sides.open(&ticket).unwrap_err().to_string().contains("used up"));
}
