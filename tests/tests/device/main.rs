//! The tests that hold on any device: the conformance suite, the segment's and the allocator's.
//!
//! They run on each backend, and are skipped, with the reason, on one that does not load. If
//! `PAGELOOM_BACKEND` names one, they run on that alone, and it is a failure if it does not load.
//! On a stand-in driver, a test also fails if it leaks or misuses anything.

mod adapters;
mod allocator;
mod buffers;
mod child;
mod cuda;
mod faults;
mod hip;
mod intel;
mod kernels;
mod raw;
mod resources;
mod segment;
mod stand_in;
mod vendors;
mod virtual_memory;

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use pageloom::backends::{AnyBackend, BackendKind, HostBackend};
use pageloom::hal::conformance::{self, Outcome};
use pageloom::{Device, Result};

/// A test that can skip itself.
type Test = Box<dyn FnOnce(&Device) -> Result<Completion, Failed> + Send>;

type Tests = Vec<(&'static str, Test)>;

/// These tests, skipped for `reason` on a device that does not suit them.
fn only_if(tests: Tests, suits: fn(&Device) -> bool, reason: &'static str) -> Tests {
    let guard = |test: Test| -> Test {
        Box::new(move |device| match suits(device) {
            true => test(device),
            false => Ok(Completion::ignored_with(reason)),
        })
    };
    tests.into_iter().map(|(name, test)| (name, guard(test))).collect()
}

macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub fn tests() -> Vec<(&'static str, crate::Test)> {
            vec![$((stringify!($name), Box::new(|device| {
                $name(device)?;
                Ok(libtest_mimic::Completion::Completed)
            }))),*]
        }
    };
}
use tests;

fn conformance_tests() -> Vec<(&'static str, Test)> {
    let test = |case: conformance::Case<AnyBackend>| -> (_, Test) {
        let name = case.name();
        let run = move |device: &Device| match case.run(device) {
            Outcome::Passed => Ok(Completion::Completed),
            Outcome::Skipped(reason) => Ok(Completion::ignored_with(reason)),
            Outcome::Failed(why) => Err(why.into()),
        };
        (name, Box::new(run))
    };
    conformance::cases().into_iter().map(test).collect()
}

const LAG: u64 = 64;

fn rows(kind: BackendKind) -> Vec<(String, Result<AnyBackend>)> {
    let host = |aliasing| {
        // A GPU's work runs late, and a test that forgets that must fail here too.
        let builder = HostBackend::builder().device_count(2).lag(LAG);
        builder.aliasing(aliasing).build().map(Into::into)
    };
    match kind {
        BackendKind::Host => {
            vec![("host".into(), host(true)), ("host_without_aliasing".into(), host(false))]
        }
        _ => vec![(kind.name().replace('-', "_"), kind.load())],
    }
}

fn suites(kind: BackendKind) -> Vec<(&'static str, Vec<(&'static str, Test)>)> {
    let mut suites = vec![
        ("conformance", conformance_tests()),
        ("segment", segment::tests()),
        ("allocator", allocator::tests()),
        ("virtual_memory", virtual_memory::tests()),
        ("resources", resources::tests()),
    ];
    if kind != BackendKind::Host {
        let is_made_up = |it: &Device| !stand_in::has_a_gpu_behind(it);
        suites.push((
            "faults",
            stand_in::only(only_if(
                faults::tests(),
                is_made_up,
                "a real GPU's work cannot be paused",
            )),
        ));
    }
    if kind == BackendKind::Cuda {
        suites.push(("application", cuda::application::tests()));
        suites.push(("buffers", buffers::tests()));
        suites.push(("troubles", stand_in::only(child::tests(cuda::troubles::TROUBLES))));
        suites.push(("kernels", stand_in::never(kernels::tests())));
        suites.push(("kernels", stand_in::never(kernels::native::tests())));
    }
    if kind == BackendKind::Hip {
        let troubles = only_if(
            child::tests(hip::TROUBLES),
            |it| !stand_in::has_a_gpu_behind(it),
            "a real GPU has no quirks",
        );
        suites.push(("application", stand_in::only(hip::tests())));
        suites.push(("troubles", stand_in::only(troubles)));
        suites.push((
            "kernels",
            only_if(
                kernels::tests(),
                stand_in::has_a_gpu_behind,
                "the kernels need an NVIDIA GPU behind the stand-in",
            ),
        ));
    }
    let on_level_zero =
        |tests| only_if(tests, |it| !adapters::is_other(it), "the device is not Level Zero's");
    if [BackendKind::LevelZero, BackendKind::Sycl].contains(&kind) {
        suites.push(("application", on_level_zero(intel::application::tests())));
        suites.push((
            "troubles",
            on_level_zero(stand_in::only(child::tests(intel::troubles::TROUBLES))),
        ));
        suites.push(("vendors", vendors::tests()));
    }
    if kind == BackendKind::Sycl {
        let on_cuda = |tests| only_if(tests, adapters::is_cuda, "the device is not CUDA's");
        suites.push(("application", on_level_zero(intel::application::linked_tests())));
        suites.push(("adapters", on_cuda(adapters::tests())));
        suites.push(("kernels", on_cuda(stand_in::never(kernels::tests()))));
    }
    suites
}

/// The questions that a real driver and its stand-in must answer alike. They open no device.
fn probes(kind: BackendKind) -> Vec<(&'static str, raw::Probe)> {
    match kind {
        BackendKind::Cuda => cuda::driver::probes(),
        BackendKind::LevelZero => intel::driver::probes(),
        _ => Vec::new(),
    }
}

fn main() -> std::process::ExitCode {
    if child::run_as_a_child() {
        return std::process::ExitCode::SUCCESS;
    }
    let named: Option<BackendKind> = std::env::var("PAGELOOM_BACKEND")
        .ok()
        .filter(|name| !["", "auto"].contains(&&**name))
        .map(|name| name.parse().unwrap());
    let mut trials = Vec::new();
    for &kind in BackendKind::ALL.iter().filter(|&&kind| named.is_none_or(|named| named == kind)) {
        for (row, backend) in rows(kind) {
            let mut add = |suite, name, run: Box<dyn FnOnce(AnyBackend) -> _ + Send>| {
                let backend = backend.clone();
                trials.push(Trial::ignorable_test(format!("{row}::{suite}::{name}"), move || {
                    match backend {
                        Err(error) if named.is_none() => {
                            Ok(Completion::ignored_with(format!("skipped: {error}")))
                        }
                        backend => run(backend?),
                    }
                }));
            };
            for (suite, tests) in suites(kind) {
                for (name, test) in tests {
                    let run = |backend| stand_in::leaves_nothing(&Device::open(backend, 0)?, test);
                    add(suite, name, Box::new(run));
                }
            }
            // Last, since they misuse the driver.
            for (name, probe) in probes(kind) {
                add("driver", name, Box::new(move |_| raw::Answers::of(probe)));
            }
        }
    }
    let mut arguments = Arguments::from_args();
    // Some tests read the device's free memory, and some capture a graph.
    arguments.test_threads = Some(1);
    libtest_mimic::run(&arguments, trials).exit_code()
}
