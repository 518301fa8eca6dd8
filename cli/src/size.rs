//! Sizes on the command line.

use bytesize::ByteSize;

/// Parses `20GiB`, `1.5 GB` or a number of bytes.
pub fn parse(text: &str) -> Result<usize, String> {
    let bytes =
        text.trim().parse::<ByteSize>().map_err(|_| "not a size, such as 20GiB or 500MiB")?;
    match bytes.as_u64() {
        0 => Err("the size must be more than zero".into()),
        // What the parser makes of an overflow.
        u64::MAX => Err("the size is too large".into()),
        bytes => Ok(bytes as usize),
    }
}

/// The most memory that a replay may hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cap {
    Bytes(usize),
    /// A multiple of the trace's peak live bytes.
    Ratio(f64),
}

impl Cap {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if let Some(ratio) = text.strip_suffix(['x', 'X']) {
            let ratio =
                ratio.trim().parse().ok().filter(|ratio: &f64| ratio.is_finite() && *ratio > 0.0);
            return ratio
                .map(Self::Ratio)
                .ok_or_else(|| "not a positive ratio, such as 1.02x".into());
        }
        if text.contains('.') && text.parse::<f64>().is_ok() {
            return Err(format!("write {text}x for a ratio, or give a unit, as in {text}GiB"));
        }
        parse(text).map(Self::Bytes)
    }

    pub fn bytes(self, peak_live_bytes: usize) -> usize {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Ratio(ratio) => (peak_live_bytes as f64 * ratio) as usize,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_is_a_size_or_a_ratio() {
        assert_eq!(Cap::parse("20GiB"), Ok(Cap::Bytes(20 << 30)));
        assert_eq!(Cap::parse("1.5 GB"), Ok(Cap::Bytes(1_500_000_000)));
        assert_eq!(Cap::parse("4096"), Ok(Cap::Bytes(4096)));
        assert_eq!(Cap::parse("1.25x").map(|cap| cap.bytes(1000)), Ok(1250));
    }

    #[test]
    fn a_cap_that_could_mean_anything_else_is_refused() {
        for text in
            ["", "x", "0", "0x", "-1x", "-1GiB", "nanx", "infx", "1.02", "lots", "99999999999TiB"]
        {
            assert!(Cap::parse(text).is_err(), "{text:?} was accepted");
        }
    }
}
