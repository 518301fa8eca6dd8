//! Settings as text.

use pageloom::{Allocator, ErrorKind, Result, Stats};
use pageloom_tests::{MIB, Rig, Spy, scatter};

use super::{assert_refused, in_a_child};

fn configured(rig: &Rig, settings: &str) -> Result<Allocator<Spy>> {
    Allocator::builder(&rig.device).configure(settings)?.build()
}

#[test]
fn a_cap_is_bytes_a_size_or_a_share_of_the_device() -> Result<()> {
    let rig = Rig::new(true);
    let total = rig.device.total_bytes();
    for (settings, cap) in [
        ("", total),
        ("cap=4096", 4096),
        (" cap = 3MiB ,", 3 * MIB),
        ("cap=1GB", 1_000_000_000),
        ("cap=25%", total / 4),
        ("cap=200%", total),
        ("cap=1MiB,cap=2MiB", 2 * MIB),
    ] {
        assert_eq!(configured(&rig, settings)?.stats().cap_bytes, cap, "{settings}");
    }
    Ok(())
}

#[test]
fn each_key_changes_what_the_allocator_does() -> Result<()> {
    // Asks for 16 MiB while that much is idle in four holes, and then frees it.
    let after_a_move = |settings: &str| -> Result<Stats> {
        let rig = Rig::new(true);
        let (allocator, stream) = (configured(&rig, settings)?, rig.device.create_stream()?);
        let _kept = scatter(&allocator, &stream, 8, 4 * MIB);
        drop(allocator.allocate(16 * MIB, &stream)?);
        Ok(allocator.stats())
    };
    let stats = after_a_move("page_size=4MiB")?;
    assert_eq!((stats.page_count, stats.spare_mapping_count), (8, 4));
    assert_eq!(after_a_move("page_size=2MiB")?.page_count, 16);
    assert_eq!(after_a_move("page_size=4MiB,aliasing=FALSE")?.spare_mapping_count, 0);
    for slack in ["slack=100%,max_slack=100%", "slack=1,max_slack=1.0"] {
        assert_eq!(after_a_move(&format!("page_size=4MiB,{slack}"))?.held_bytes, 48 * MIB);
    }

    for (waits, fits) in [("true", true), ("false", false)] {
        let rig = Rig::new(true);
        let allocator = configured(&rig, &format!("cap=4MiB,waits={waits}"))?;
        drop(allocator.allocate(4 * MIB, &rig.held_stream())?);
        assert_eq!(allocator.allocate(4 * MIB, &rig.held_stream()).is_ok(), fits);
    }
    Ok(())
}

#[test]
fn a_bad_setting_is_named() {
    let rig = Rig::new(true);
    for (setting, cause) in [
        ("limit=1", "the known keys are cap,"),
        ("cap", "a size such as"),
        ("cap=0", "a size such as"),
        ("cap=99999999999EiB", "a size such as"),
        ("cap=-5%", "a percentage"),
        ("slack=nan", "a percentage"),
        ("waits=1", "true or false"),
        ("max_spare_mappings=-1", "a whole number"),
    ] {
        for part in [cause, &format!("{setting:?}")] {
            let result = configured(&rig, &format!("slack=2%,{setting}"));
            assert_refused(result, ErrorKind::InvalidArgument, part);
        }
    }
    let odd = configured(&rig, "page_size=32MB");
    assert_refused(odd, ErrorKind::InvalidArgument, "multiple of 2 MiB");
}

#[test]
fn the_shared_allocator_reads_the_variable() -> Result<()> {
    if in_a_child(&[("PAGELOOM_CONF", "cap=6MiB")]).is_none() {
        assert_eq!(Allocator::shared(&Rig::new(true).device)?.stats().cap_bytes, 6 * MIB);
    }
    Ok(())
}

#[test]
fn a_device_has_one_shared_allocator_whatever_the_type_of_its_backend() -> Result<()> {
    let rig = Rig::new(true);
    let first = Allocator::shared(&rig.device)?;
    let second = Allocator::shared(&pageloom::Device::open(rig.host.clone(), 0)?);
    assert_refused(second, ErrorKind::InvalidArgument, "Spy");
    assert_eq!(Allocator::shared(&rig.device)?, first);
    Ok(())
}

#[test]
fn a_bad_variable_is_named() {
    if in_a_child(&[("PAGELOOM_CONF", "cap=lots")]).is_none() {
        let refusal = Allocator::shared(&Rig::new(true).device);
        assert_refused(refusal, ErrorKind::InvalidArgument, "PAGELOOM_CONF: bad setting");
    }
}
