//! Gives the extension the C library's `SONAME`, so that code linked to `libpageloom.so` uses the
//! extension.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libpageloom.so");
}
