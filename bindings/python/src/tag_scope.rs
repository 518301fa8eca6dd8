//! The `with pageloom.tag(...)` scopes that are open on each thread.
//!
//! The tasks of an event loop share a thread, and enter and leave their scopes in any order. So a scope
//! that a task has opened applies only in that task's context, and the tag is chosen again at each
//! allocation. The choice is made in Rust, since a signal could interrupt Python code.

use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::ptr;

use pageloom_abi::*;
use pyo3::prelude::*;

use crate::error::call;

#[pyclass(frozen, module = "pageloom._native")]
pub struct TagScope {
    name: Option<CString>,
    flags: u32,
    /// Set if a task opened the scope: the `ContextVar` that lists the scopes of the current context.
    variable: Option<Py<PyAny>>,
}

thread_local! {
    /// The innermost comes last.
    static OPEN: RefCell<Vec<Py<TagScope>>> = const { RefCell::new(Vec::new()) };
}

#[pymethods]
impl TagScope {
    #[new]
    fn new(name: Option<CString>, flags: u32, variable: Option<Py<PyAny>>) -> Self {
        Self { name, flags, variable }
    }

    fn open(this: Py<Self>, py: Python<'_>) -> PyResult<()> {
        let scope = this.get();
        call(py, || scope.choose(scope.flags))?;
        OPEN.with_borrow_mut(|open| open.push(this));
        after_a_change(py)
    }

    fn close(this: Py<Self>, py: Python<'_>) -> PyResult<()> {
        OPEN.with_borrow_mut(|open| open.retain(|scope| !scope.is(&this)));
        after_a_change(py)
    }
}

impl TagScope {
    fn choose(&self, flags: u32) -> pageloom_status {
        let name = self.name.as_deref().map_or(ptr::null(), CStr::as_ptr);
        // SAFETY: the name is null or a C string.
        unsafe { pageloom_choose_tag(name, flags) }
    }
}

fn after_a_change(py: Python<'_>) -> PyResult<()> {
    let has_tasks = OPEN.with_borrow(|open| open.iter().any(|it| it.get().variable.is_some()));
    choose_the_innermost(py);
    // SAFETY: the callback is a static function, and only chooses a tag.
    call(py, || unsafe { pageloom_set_tag_chooser(has_tasks.then_some(choose_for_this_task)) })
}

extern "C" fn choose_for_this_task() {
    Python::try_attach(choose_the_innermost);
}

/// Chooses the tag of the innermost scope that applies. The name cannot be refused, since it was accepted
/// when the scope opened.
fn choose_the_innermost(py: Python<'_>) {
    let holds = |scope: &&Py<TagScope>| match &scope.get().variable {
        None => true,
        Some(variable) => {
            let scopes = variable.bind(py).call_method0("get");
            scopes.and_then(|scopes| scopes.contains(scope)).unwrap_or(false)
        }
    };
    // A garbage collection during `get` can close a scope, so copy the list instead of keeping it
    // borrowed.
    let copy =
        |open: &RefCell<Vec<Py<_>>>| open.borrow().iter().map(|it| it.clone_ref(py)).collect();
    let open: Vec<Py<TagScope>> = OPEN.try_with(copy).unwrap_or_default();
    match open.iter().rfind(holds) {
        Some(scope) => scope.get().choose(scope.get().flags & !PAGELOOM_ON_HOST),
        // SAFETY: the name is null.
        None => unsafe { pageloom_set_tag(ptr::null()) },
    };
}
