//! Questions to the runtime about its objects.

/// Calls one of the runtime's `GetInfo` functions, which end in a size, a place for the value and
/// a place for its size. The value's type is that of `$blank`.
macro_rules! info {
    ($api:expr, $name:ident($($argument:expr),*), $blank:expr) => {{
        let mut value = $blank;
        let (size, out) = (size_of_val(&value), std::ptr::from_mut(&mut value).cast());
        $crate::call::call!($api, $name($($argument,)* size, out, std::ptr::null_mut())).map(|()| value)
    }};
}
pub(super) use info;
