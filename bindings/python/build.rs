//! Names the extension as the C library, so that what links to that library gets this one.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpageloom.so");
}
