//! Serves CUDA's stream-ordered allocation calls, for programs that know nothing of Pageloom.
//!
//! `served.rs` lists the driver's functions. This library exports each with `pageloom_` before its name, and is no
//! part of `pageloom.h` there. The shim of `pageloom run`, or [`serve_cuda_allocations`](crate::serve_cuda_allocations),
//! gives them the driver's own names. Whatever Pageloom cannot serve goes to the driver unchanged.

mod blocks;
mod captures;
mod contexts;
mod driver;
mod lookup;
mod pools;
mod room;
mod served;

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::api::forward::{MISSING, Target, like};
use crate::state::process::{check_process, say};
use contexts::per_thread;
use driver::{Code, UNKNOWN, cu};

/// Passes a call's own arguments to the driver's function of the same name.
type Pass<'a> = &'a dyn Fn() -> Code;

macro_rules! define {
    ($($name:ident($($argument:ident: $type:ty),*) => $module:ident::$serve:ident($($given:expr),*);)*) => {
        $(
            #[unsafe(export_name = concat!("pageloom_", stringify!($name)))]
            #[allow(non_snake_case, unused_unsafe, reason = "the names are the driver's, and some calls are safe")]
            unsafe extern "C" fn $name($($argument: $type),*) -> Code {
                const NAME: &CStr = c_string(concat!("pageloom_", stringify!($name), "\0"));
                static FIRST_COPY: Target = Target::new();
                let (target, own) = (FIRST_COPY.get(NAME), $name as unsafe extern "C" fn($($type),*) -> Code);
                // SAFETY: the caller keeps the contract of the driver's function, and `target` is this
                // function in another copy of the library.
                unsafe {
                    if !target.is_null() && target != MISSING {
                        return like(own, target)($($argument),*);
                    }
                    let pass = || cu!($name($($argument),*));
                    // A forked child may have inherited a lock that is held.
                    if check_process().is_err() {
                        return pass();
                    }
                    catch_unwind(AssertUnwindSafe(|| $module::$serve(&pass, $($given),*))).unwrap_or(UNKNOWN)
                }
            }
        )*

        /// The driver's name of each function, and the address of the one that serves it.
        fn served_functions() -> impl Iterator<Item = (&'static str, usize)> {
            [$((stringify!($name), $name as *const () as usize)),*].into_iter()
        }
    };
}
crate::with_each_served_function!(define);

const fn c_string(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("the text does not end in its only zero"),
    }
}

/// Makes Pageloom serve the program's calls of `cuMemAllocAsync` and `cuMemFreeAsync`. Write it once, in the
/// program's own crate:
///
/// ```
/// pageloom_abi::serve_cuda_allocations!();
/// # fn main() {}
/// ```
///
/// It reaches every crate that is linked to the driver, as candle is. It cannot reach a crate that opens the
/// driver at run time, as cudarc does by default. Start such a program with `pageloom run` instead.
///
/// The settings come from the variable `PAGELOOM_CONF`. The blocks are those of `pageloom::Allocator::shared`.
#[macro_export]
macro_rules! serve_cuda_allocations {
    () => {
        #[allow(non_snake_case)]
        const _: () = {
            $crate::with_each_served_function!($crate::define_under_the_drivers_names);

            #[used]
            #[unsafe(link_section = ".fini_array")]
            static AT_EXIT: extern "C" fn() = $crate::say_if_never_reached;
        };
    };
}

/// Tells a program with `serve_cuda_allocations` if the line can have had no effect.
#[doc(hidden)]
pub extern "C" fn say_if_never_reached() {
    if crate::pageloom_has_been_used() == 0 && driver::was_opened_at_run_time() {
        say(
            "serve_cuda_allocations!() has served nothing, since this program is not linked to the CUDA driver. \
             Turn cudarc's feature `dynamic-linking` on, or start the program with `pageloom run`",
        );
    }
}
