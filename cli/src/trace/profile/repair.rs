//! Repairs the JSON of PyTorch's profiler, which writes names and paths without escaping them.

use memchr::{memchr, memchr2, memmem};

/// Overwrites the quotes and backslashes in one line's strings that JSON does not allow, and returns
/// whether there were any. Valid JSON never changes. Nor does the line of a memory event, since a guess
/// there could change the result.
pub fn repair(line: &mut [u8]) -> bool {
    let (mut at, mut faults) = (0, Vec::new());
    while let Some(offset) = memchr(b'"', &line[at..]) {
        match end_of_string(line, at + offset + 1, &mut faults) {
            Some(end) => at = end + 1,
            None => return false,
        }
    }
    let has = |word: &str| memmem::find(line, word.as_bytes()).is_some();
    if faults.is_empty() || ["[memory]", "[OutOfMemory]", "\"Addr\""].into_iter().any(has) {
        return false;
    }
    for index in faults {
        line[index] = b'?';
    }
    true
}

/// The index of the quote that ends the string which begins at `at`. Adds the string's faults to `faults`.
fn end_of_string(line: &[u8], mut at: usize, faults: &mut Vec<usize>) -> Option<usize> {
    let mut has_stray_quote = false;
    loop {
        let index = at + memchr2(b'"', b'\\', &line[at..])?;
        let rest = &line[index + 1..];
        at = index + 1;
        if line[index] == b'\\' {
            if is_escape(rest) {
                at += 1;
            } else {
                faults.push(index);
            }
            continue;
        }
        let rest = rest.trim_ascii();
        let is_the_end = if has_stray_quote {
            // The text itself looks like JSON, so only the profiler's own next key can end it.
            let keys = [", \"pid\":", ", \"tid\":", ", \"ts\":"];
            matches!(rest, [] | [b',']) || keys.iter().any(|key| rest.starts_with(key.as_bytes()))
        } else {
            matches!(rest, [] | [b',' | b':' | b'}' | b']', ..])
        };
        if is_the_end {
            return Some(index);
        }
        faults.push(index);
        has_stray_quote = true;
    }
}

/// Whether a backslash before `rest` is a valid escape.
fn is_escape(rest: &[u8]) -> bool {
    match rest {
        [b'u', digits @ ..] => {
            digits.get(..4).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit))
        }
        [letter, ..] => b"\"\\/bfnrt".contains(letter),
        [] => false,
    }
}
