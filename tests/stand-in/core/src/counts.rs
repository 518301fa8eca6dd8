//! How many objects of each kind are alive, and how often the driver was misused.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, PoisonError};

static COUNTS: Mutex<BTreeMap<&str, u64>> = Mutex::new(BTreeMap::new());

fn counts() -> MutexGuard<'static, BTreeMap<&'static str, u64>> {
    COUNTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts as one object of its kind for as long as it lives.
pub struct Counted(&'static str);

impl Counted {
    /// Adds one to the count of `kind`.
    pub fn new(kind: &'static str) -> Self {
        *counts().entry(kind).or_default() += 1;
        Self(kind)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        counts().entry(self.0).and_modify(|count| *count -= 1);
    }
}

/// Notes a call that the real driver accepts in silence, and that no correct program makes.
/// The first of each kind goes to standard error.
pub fn misuse(what: &'static str) {
    static SEEN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    *counts().entry("misuses").or_default() += 1;
    if SEEN.lock().is_ok_and(|mut seen| seen.insert(what)) {
        complain(format_args!("misuse: {what}"));
    }
}

pub(crate) fn count(kind: &str) -> u64 {
    counts().get(kind).copied().unwrap_or(0)
}

pub(crate) fn report_at_exit() {
    extern "C" fn report() {
        let each: Vec<_> = counts().iter().map(|(kind, count)| format!("{kind}={count}")).collect();
        complain(format_args!("at exit: {}", each.join(" ")));
    }
    // SAFETY: the C library also runs the handler if this library is unloaded first.
    unsafe { libc::atexit(report) };
}

pub(crate) fn complain(text: impl std::fmt::Display) {
    // There is nowhere left to report a failure of this.
    let _ = writeln!(io::stderr(), "stand-in: {text}");
}
