//! A row's numbers, as RMM and as spreadsheets write them.

use crate::trace::quoted;

/// What stands between groups of three digits. The last is a no-break space outside UTF-8.
const GROUP_MARKS: [char; 9] =
    [',', '.', ' ', '\'', '\u{2019}', '_', '\u{a0}', '\u{202f}', char::REPLACEMENT_CHARACTER];

fn in_radix(digits: &[u8], radix: u32) -> Option<u64> {
    digits.first()?;
    digits.iter().try_fold(0u64, |number, &digit| {
        number.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
    })
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    in_radix(digits, 10)
}

pub fn is_pointer(field: &[u8]) -> bool {
    matches!(field, [b'0', b'x' | b'X', ..]) || field.eq_ignore_ascii_case(b"(nil)")
}

pub fn hexadecimal(column: &str, field: &[u8]) -> Result<u64, String> {
    let number = match field {
        [b'0', b'x' | b'X', digits @ ..] => in_radix(digits, 16),
        _ if field.eq_ignore_ascii_case(b"(nil)") => Some(0),
        _ => in_radix(without_zero_fraction(field), 16),
    };
    number.ok_or_else(|| format!("{column} {} is not a hexadecimal number", quoted(field)))
}

/// A number that only tells threads apart. Text before it is a logger's prefix.
pub fn thread(field: &[u8]) -> Result<u64, String> {
    let word = field.rsplit(|&byte| byte == b' ').next().unwrap_or(field);
    let number = Sizes::default().parse(field, b',').ok().map(|number| number as u64);
    (number.or_else(|| decimal(word)).or_else(|| hexadecimal("", word).ok()))
        .ok_or_else(|| format!("Thread {} is not a whole number", quoted(field)))
}

fn without_zero_fraction(field: &[u8]) -> &[u8] {
    match field.iter().rposition(|&byte| byte != b'0') {
        Some(mark) if b".,".contains(&field[mark]) && mark + 1 < field.len() => &field[..mark],
        _ => field,
    }
}

/// Reads sizes, and learns from them what a point and a comma mean in this file.
#[derive(Default)]
pub struct Sizes {
    decimal_mark: Option<char>,
}

impl Sizes {
    pub fn parse(&mut self, field: &[u8], separator: u8) -> Result<usize, String> {
        let number = decimal(field).map_or_else(|| self.parse_formatted(field, separator), Ok);
        number.map(|number| number as usize).map_err(|why| format!("Size {} {why}", quoted(field)))
    }

    #[cold]
    fn parse_formatted(&mut self, field: &[u8], separator: u8) -> Result<u64, &'static str> {
        const NOT_WHOLE: &str = "is not a whole number of bytes";
        let text = String::from_utf8_lossy(field);
        let text = text.strip_prefix('+').unwrap_or(&text);
        if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
            return scientific(mantissa, exponent).unwrap_or(Err(NOT_WHOLE));
        }
        let bare = &text[..without_zero_fraction(text.as_bytes()).len()];
        let mark = text[bare.len()..].chars().next();
        let (as_whole, with_fraction) = (grouped(text), grouped(bare).filter(|_| mark.is_some()));
        match (as_whole, with_fraction.filter(|&(_, group_mark)| group_mark != mark)) {
            (Some((number, group_mark)), None) => {
                let other = group_mark.and_then(|mark| match mark {
                    ',' => Some('.'),
                    '.' => Some(','),
                    _ => None,
                });
                self.decimal_mark = other.or(self.decimal_mark);
                Ok(number)
            }
            (None, Some((number, _))) => {
                self.decimal_mark = mark;
                Ok(number)
            }
            // Such as 512.000. Where commas part the fields, the decimal mark is a point.
            (Some((thousands, _)), Some((units, _))) => {
                match self.decimal_mark.or((separator == b',' && mark == Some(',')).then_some('.'))
                {
                    Some(decimal_mark) if Some(decimal_mark) == mark => Ok(units),
                    Some(_) => Ok(thousands),
                    None => Err("has either three decimals or a thousands mark; \
                                 save the column as plain whole numbers"),
                }
            }
            (None, None) => Err(NOT_WHOLE),
        }
    }
}

/// Digits, perhaps in groups, with the mark between those. In India only the last has three.
fn grouped(text: &str) -> Option<(u64, Option<char>)> {
    let Some(mark) = text.chars().find(|c| GROUP_MARKS.contains(c)) else {
        return Some((decimal(text.as_bytes())?, None));
    };
    let groups: Vec<_> = text.splitn(12, mark).collect();
    let [first, middle @ .., last] = &groups[..] else { return None };
    let is_grouped = (1..=3).contains(&first.len())
        && !first.starts_with('0')
        && middle.iter().all(|group| (2..=3).contains(&group.len()))
        && last.len() == 3;
    Some((decimal(groups.concat().as_bytes()).filter(|_| is_grouped)?, Some(mark)))
}

/// It is exact only if its digits reach down to the units.
fn scientific(mantissa: &str, exponent: &str) -> Option<Result<u64, &'static str>> {
    let (whole, fraction) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let exponent = usize::from(exponent.parse::<u8>().ok()?);
    decimal(whole.as_bytes())?;
    let Some((units, rest)) = fraction.split_at_checked(exponent) else {
        return Some(Err("was rounded by a spreadsheet; save the column as plain whole numbers"));
    };
    let number = decimal([whole, units].concat().as_bytes())?;
    rest.bytes().all(|digit| digit == b'0').then_some(Ok(number))
}
