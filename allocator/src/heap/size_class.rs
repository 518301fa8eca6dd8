//! Size classes: 32 for each power of two, so sizes within a class differ by about 3%.

use crate::base::UNIT;

const STEP_BITS: u32 = 5;
const WORDS: usize = 20;

/// Enough for 8 PiB. Anything larger falls in the last class.
pub(super) const COUNT: usize = WORDS * 64;

/// The class of `size`, a multiple of [`UNIT`]. A larger size never has a lower class.
#[inline]
pub(super) fn of(size: usize) -> usize {
    let units = size / UNIT;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (units >> shift)).min(COUNT - 1)
}

/// A set of classes that finds its next member in constant time.
#[derive(Default)]
pub(super) struct ClassSet {
    /// Bit `n` is set exactly when word `n` is not zero.
    summary: u64,
    words: [u64; WORDS],
}

impl ClassSet {
    #[inline]
    pub(super) fn insert(&mut self, class: usize) {
        self.words[class / 64] |= 1 << (class % 64);
        self.summary |= 1 << (class / 64);
    }

    #[inline]
    pub(super) fn remove(&mut self, class: usize) {
        let word = &mut self.words[class / 64];
        *word &= !(1 << (class % 64));
        self.summary &= !(u64::from(*word == 0) << (class / 64));
    }

    /// The lowest member that is at least `class`.
    #[inline]
    pub(super) fn first_from(&self, class: usize) -> Option<usize> {
        let index = class / 64;
        let rest = self.words.get(index)? >> (class % 64);
        if rest != 0 {
            return Some(class + rest.trailing_zeros() as usize);
        }
        let index = (self.summary & (!1 << index)).trailing_zeros() as usize;
        Some(index * 64 + self.words.get(index)?.trailing_zeros() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_rise_by_at_most_one_with_size() {
        for units in 1..100_000 {
            assert!(matches!(of((units + 1) * UNIT) - of(units * UNIT), 0 | 1), "at {units} units");
        }
        assert_eq!([1, 63, 64, 65, 66].map(|units| of(units * UNIT)), [1, 63, 64, 64, 65]);
        assert_eq!(of(usize::MAX), COUNT - 1);
    }

    #[test]
    fn the_next_member_is_found_across_words() {
        let mut set = ClassSet::default();
        [3, 63, 700, COUNT - 1].into_iter().for_each(|class| set.insert(class));
        set.remove(700);
        let found = [0, 3, 4, 64, COUNT - 1, COUNT].map(|class| set.first_from(class));
        assert_eq!(found, [Some(3), Some(3), Some(63), Some(COUNT - 1), Some(COUNT - 1), None]);
    }
}
