//! The host backend itself, opening devices, and the choice of backend.

use pageloom::backends::{BackendKind, Choice, HostBackend};
use pageloom::hal::{Access, Address, Device, PhysicalMemory, Reservation, Rows};
use pageloom::{Allocator, ErrorKind, ExpandableSegment};
use pageloom_tests::{Call, MIB, Outstanding, Rig, scatter};

/// What the kernel says of the mapping around `address`: its permissions, and its KiB in RAM.
fn kernel_view(address: Address) -> (String, usize) {
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let contains = |line: &&str| {
        let bounds = line.split(' ').next().and_then(|range| range.split_once('-'));
        let number = |hex| u64::from_str_radix(hex, 16).unwrap();
        bounds.is_some_and(|(start, end)| (number(start)..number(end)).contains(&address.0))
    };
    let mut lines = maps.lines().skip_while(|line| !contains(line));
    let word = |line: Option<&str>| line.unwrap().split_whitespace().nth(1).unwrap().to_owned();
    (word(lines.next()), word(lines.find(|line| line.starts_with("Rss:"))).parse().unwrap())
}

#[test]
fn pages_have_real_protection_and_cost_ram_only_when_touched() {
    let Rig { device, .. } = Rig::new(true);
    let addresses = Reservation::new(&device, 48 << 30).unwrap();
    let mut mapping = addresses
        .map(0, &PhysicalMemory::new(&device, 48 << 30).unwrap(), Access::ReadWrite)
        .unwrap();
    assert_eq!(kernel_view(addresses.address()), ("rw-s".into(), 0));
    mapping.write(47 << 30, b"x").unwrap();
    assert!((1..=2048).contains(&kernel_view(addresses.address()).1));
    for (access, permissions) in [(Access::Read, "r--s"), (Access::None, "---s")] {
        mapping.set_access(&device, access).unwrap();
        assert_eq!(kernel_view(addresses.address()).0, permissions);
    }
    mapping.unmap().unwrap();
    assert_eq!(kernel_view(addresses.address()).0, "---p");
}

#[test]
fn work_on_unmapped_memory_loses_the_device() {
    let rig = Rig::new(true);
    let (mut segment, stream) = (ExpandableSegment::new(&rig.device).unwrap(), rig.held_stream());
    segment.map(0..1).unwrap();
    // SAFETY: the host backend checks a copy's addresses when it runs.
    unsafe { stream.copy_to_device(Rows::one(segment.address(), 4), b"late".as_ptr()) }.unwrap();
    segment.unmap(0..2 * MIB).unwrap();
    assert_eq!(stream.synchronize().unwrap_err().kind(), ErrorKind::DeviceLost);
}

#[test]
fn lagging_work_runs_after_that_many_ticks() {
    let Rig { host, device, .. } = Rig::with(HostBackend::builder().lag(3));
    let fence = device.create_stream().unwrap().record().unwrap();
    let passed = [(); 3].map(|()| {
        host.tick();
        fence.has_passed().unwrap()
    });
    assert_eq!(passed, [false, false, true]);
}

#[test]
fn a_stream_that_waits_for_a_held_one_is_held_too() {
    let rig = Rig::new(true);
    let (held, waiting) = (rig.held_stream(), rig.device.create_stream().unwrap());
    let [first, second] = [held.record().unwrap(), held.record().unwrap()];
    waiting.wait(&first).unwrap();
    let after = waiting.record().unwrap();
    assert!(!after.has_passed().unwrap());
    rig.host.advance(held.handle(), 1);
    assert_eq!(
        [&first, &after, &second].map(|fence| fence.has_passed().unwrap()),
        [true, true, false]
    );
}

#[test]
fn bad_settings_are_refused() {
    let host = HostBackend::builder;
    for settings in [host().device_bytes(1), host().device_count(0), host().granularity(3 * MIB)] {
        assert_eq!(settings.build().unwrap_err().kind(), ErrorKind::InvalidArgument);
    }
    let rig = Rig::new(true);
    let allocator = || rig.allocator(64);
    for (settings, name) in [
        (allocator().slack(f64::NAN), "slack"),
        (allocator().max_slack(-1.0), "max_slack"),
        (allocator().page_bytes(MIB), "the page size"),
        (allocator().soft_cap(30.0), "soft_cap"),
    ] {
        assert!(settings.build().unwrap_err().to_string().starts_with(name));
    }
    assert_eq!(Device::open(rig.spy, 1).unwrap_err().kind(), ErrorKind::InvalidArgument);
}

#[test]
fn claims_are_tried_when_a_device_is_opened() {
    let Rig { spy, .. } = Rig::new(true);
    // The calls are: reserve, create, map, set access, and then the alias's map.
    spy.fail(ErrorKind::Other, |number, call| number == 4 && call == Call::Map);
    let found = Device::open(spy.clone(), 0).unwrap().capabilities();
    assert_eq!((found.aliasing, found.host_pages), (false, true));

    spy.fail(ErrorKind::Unsupported, |_, call| call == Call::SetAccess);
    let error = Device::open(spy.clone(), 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("virtual memory does not work"), "{error}");
    assert_eq!(spy.outstanding(), Outstanding::default());
}

#[test]
fn a_backend_that_is_asked_for_by_name_never_falls_back() {
    for &kind in BackendKind::ALL {
        assert_eq!(
            Choice::named(kind.name()).ok().map(|choice| choice.kind),
            kind.load().ok().map(|_| kind)
        );
    }
    let auto = Choice::named("auto").unwrap();
    let tried: Vec<_> = auto.passed_over.iter().map(|(kind, _)| *kind).chain([auto.kind]).collect();
    assert!(BackendKind::ALL.starts_with(&tried));
    assert!(Choice::named("metal").unwrap_err().to_string().contains("auto, cuda"));
}

#[test]
fn a_peer_reaches_old_new_and_spare_mappings() {
    let rig = Rig::with(HostBackend::builder().device_count(2));
    let (peer, stream) =
        (Device::open(rig.spy.clone(), 1).unwrap(), rig.device.create_stream().unwrap());
    let allocator = rig.allocator(64).build().unwrap();
    let mut blocks = scatter(&allocator, &stream, 4, 4 * MIB);
    drop(allocator.allocate(8 * MIB, &stream).unwrap());

    allocator.add_peer(&peer).unwrap();
    blocks.extend([8 * MIB, 16 * MIB, 100].map(|len| allocator.allocate(len, &stream).unwrap()));
    for block in &mut blocks {
        // SAFETY: the block is live, and the host backend checks the peer's access.
        unsafe {
            peer.create_stream().unwrap().write(block.address() + (block.len() - 4), b"peer")
        }
        .unwrap();
        assert_eq!(block.read_to_vec(block.len() - 4..block.len()).unwrap(), b"peer");
    }
}

#[test]
fn devices_do_not_mix() {
    let (rig, foreign) =
        (Rig::with(HostBackend::builder().device_count(2).device_bytes(64 * MIB)), Rig::new(true));
    let devices = [rig.device.clone(), Device::open(rig.spy.clone(), 1).unwrap()];
    let [first, second] = devices
        .each_ref()
        .map(|device| (Allocator::new(device).unwrap(), device.create_stream().unwrap()));
    let [mut block, _other] =
        [&first, &second].map(|(allocator, stream)| allocator.allocate(60 * MIB, stream).unwrap());
    let foreign_stream = foreign.device.create_stream().unwrap();
    let refusals = [
        first.0.allocate(1, &second.1).err(),
        first.0.allocate(1, &foreign_stream).err(),
        block.record_stream(&foreign_stream).err(),
    ];
    assert_eq!(refusals.map(|error| error.unwrap().kind()), [ErrorKind::InvalidArgument; 3]);
    assert_eq!(first.0.add_peer(&foreign.device).unwrap_err().kind(), ErrorKind::Unsupported);
}
