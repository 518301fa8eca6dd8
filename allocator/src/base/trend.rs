//! Finds a leak: live bytes whose low points rise steadily from step to step.

/// The history has at most this many spans. When it is full, neighbouring spans are merged.
const MOST_SPANS: usize = 64;
/// The history is judged in this many parts. The first part is left out, as the job's warm-up.
const PARTS: usize = 8;
/// A rise is steady if no part has this many times the rise of another.
const MOST_UNEVEN: usize = 8;
/// A step frees at least this many times what it keeps. A forward pass keeps more of its bytes.
const LEAST_FREED_PER_KEPT: u128 = 3;

/// The low points of the live bytes over a job's life, in constant space. Time is counted in frees.
#[derive(Clone, Debug)]
pub struct Trend {
    /// The first `span_count` are in use. A free must not allocate, so this is no vector.
    spans: [Span; MOST_SPANS],
    span_count: usize,
    open: Span,
    frees_per_span: u64,
    free_count: u64,
}

#[derive(Clone, Copy, Debug)]
struct Span {
    low: LowPoint,
    freed_bytes: u128,
}

/// A moment at which few bytes were live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LowPoint {
    /// The bytes that were live.
    pub live_bytes: usize,
    /// How many blocks had been freed.
    pub free_count: u64,
}

impl Span {
    const EMPTY: Self =
        Self { low: LowPoint { live_bytes: usize::MAX, free_count: 0 }, freed_bytes: 0 };

    fn merged(spans: &[Self]) -> Self {
        spans.iter().fold(Self::EMPTY, |all, span| Self {
            low: all.low.min(span.low),
            freed_bytes: all.freed_bytes + span.freed_bytes,
        })
    }
}

impl Default for Trend {
    fn default() -> Self {
        Self {
            spans: [Span::EMPTY; MOST_SPANS],
            span_count: 0,
            open: Span::EMPTY,
            frees_per_span: 1,
            free_count: 0,
        }
    }
}

impl Trend {
    /// Notes the free of `len` bytes, which has left `live_bytes` live.
    #[inline]
    pub fn note_free(&mut self, len: usize, live_bytes: usize) {
        self.free_count += 1;
        self.open.freed_bytes += len as u128;
        if live_bytes < self.open.low.live_bytes {
            self.open.low = LowPoint { live_bytes, free_count: self.free_count };
        }
        if self.free_count & (self.frees_per_span - 1) == 0 {
            self.close_the_span();
        }
    }

    #[cold]
    fn close_the_span(&mut self) {
        self.spans[self.span_count] = std::mem::replace(&mut self.open, Span::EMPTY);
        self.span_count += 1;
        if self.span_count == MOST_SPANS {
            self.span_count /= 2;
            self.frees_per_span *= 2;
            for index in 0..self.span_count {
                self.spans[index] = Span::merged(&self.spans[2 * index..2 * index + 2]);
            }
        }
    }

    /// An early and a late low point, if the low points have risen steadily by at least 1% over the
    /// whole history, or over its second half.
    pub fn growth(&self) -> Option<[LowPoint; 2]> {
        let spans = &self.spans[..self.span_count];
        let growth = growth_in(spans).or(growth_in(&spans[spans.len() / 2..]))?;
        // The job may have freed its growth since the last span ended.
        (self.open.low.live_bytes > growth[0].live_bytes).then_some(growth)
    }
}

fn growth_in(spans: &[Span]) -> Option<[LowPoint; 2]> {
    if spans.len() < PARTS {
        return None;
    }
    let mut parts: Vec<_> =
        spans.rchunks(spans.len() / PARTS).take(PARTS - 1).map(Span::merged).collect();
    parts.reverse();
    let rises =
        parts.windows(2).map(|it| it[1].low.live_bytes.saturating_sub(it[0].low.live_bytes));
    let is_steady = rises.clone().min()?.saturating_mul(MOST_UNEVEN) > rises.max()?;
    let (first, last) = (parts.first()?.low, parts.last()?.low);
    let kept_bytes = last.live_bytes.saturating_sub(first.live_bytes);
    let has_steps =
        Span::merged(&parts[1..]).freed_bytes >= LEAST_FREED_PER_KEPT * kept_bytes as u128;
    (is_steady && has_steps && kept_bytes >= last.live_bytes / 100).then_some([first, last])
}
