//! Calls into a driver that go past the backends, and the probes that are made of them.

use std::fmt::Debug;

use libtest_mimic::{Completion, Failed};

/// Calls a function of an open library by its name, and gives its result code. The arguments'
/// types make the signature, so each must be the driver's own.
macro_rules! call {
    (@infer $argument:expr) => { _ };
    ($library:expr, $name:ident($($argument:expr),*)) => {{
        // SAFETY: the tests pass the types that the driver's header declares, and pointers to their
        // own variables.
        #[allow(unused_unsafe)]
        let code = unsafe {
            type Library = libloading::Library;
            let name = stringify!($name).as_bytes();
            Library::get::<unsafe extern "C" fn($($crate::raw::call!(@infer $argument)),*) -> u32>(
                $library, name,
            )
            .unwrap()($($argument),*)
        };
        code
    }};
}
pub(crate) use call;

/// Asks a driver some questions.
pub type Probe = fn(&mut Answers);

macro_rules! probes {
    ($($name:ident),* $(,)?) => {
        pub fn probes() -> Vec<(&'static str, crate::raw::Probe)> {
            vec![$((stringify!($name), $name)),*]
        }
    };
}
pub(crate) use probes;

/// The answers that were not the expected ones. A probe goes on after one, so that a single run on
/// a real driver shows every difference.
pub struct Answers(Vec<String>);

impl Answers {
    /// Runs `probe` on a thread of its own, which starts with no driver state.
    pub fn of(probe: Probe) -> Result<Completion, Failed> {
        let mut answers = Self(Vec::new());
        let ended = std::thread::scope(|scope| scope.spawn(|| probe(&mut answers)).join());
        if ended.is_err() {
            answers.0.push("a step that must succeed failed, and the probe stopped there".into());
        }
        match &answers.0[..] {
            [] => Ok(Completion::Completed),
            wrong => Err(wrong.join("\n").into()),
        }
    }

    pub fn expect<T: PartialEq + Debug>(&mut self, question: &str, found: T, expected: T) {
        if found != expected {
            self.0.push(format!("{question}: {found:?}, not {expected:?}"));
        }
    }
}
