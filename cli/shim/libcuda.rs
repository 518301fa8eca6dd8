//! The `libcuda.so.1` of `pageloom run`. `build.rs` compiles it, and the command carries it.
//!
//! It exports only the functions that Pageloom serves. It depends on the real driver under another name, so the
//! loader finds every other function there.

#![no_std]
#![allow(non_snake_case)]

mod served;

with_each_served_function!(define_under_the_drivers_names);

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The functions only pass their arguments on, so nothing comes here.
    loop {}
}
