//! The map of pages: each stream's pages in order of address, cut into equal squares.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;

use maud::{Markup, html};
use pageloom::hal::Bytes;
use pageloom::{Address, Extent, Stream};

const COLUMNS: usize = 64;
/// The squares are as small as they can be with no more rows than this for all pages.
const ROWS: usize = 12;
const SMALLEST_SQUARE: usize = 64 << 10;
/// Later streams share a band.
const NAMED_STREAMS: usize = 12;
/// A square and the gap after it, in the picture's units.
const PITCH: usize = 14;
const SIDE: usize = 13;

pub struct Map {
    pub square_bytes: usize,
    pub held_bytes: usize,
    /// By stream.
    bands: BTreeMap<usize, Band>,
}

#[derive(Default)]
struct Band {
    held_bytes: usize,
    squares: Vec<Square>,
}

#[derive(Clone, Copy, Default)]
struct Square {
    live_bytes: usize,
    /// Of the listed block that has over half of it.
    rank: Option<usize>,
}

impl Map {
    /// `largest` has the addresses of the blocks that the report lists.
    pub fn of(extents: &[Extent], streams: &[Stream], largest: &[Address]) -> Self {
        let numbers: HashMap<_, _> = streams.iter().map(Stream::id).zip(0..).collect();
        let held_bytes: usize = extents.iter().map(|extent| extent.size).sum();
        let square_bytes =
            held_bytes.div_ceil(COLUMNS * ROWS).next_power_of_two().max(SMALLEST_SQUARE);
        let mut bands = BTreeMap::<_, Band>::new();
        for extent in extents {
            let stream =
                numbers.get(&extent.stream.id()).map_or(NAMED_STREAMS, |&n| n.min(NAMED_STREAMS));
            let band = bands.entry(stream).or_default();
            let base = band.held_bytes;
            band.held_bytes += extent.size;
            band.squares.resize(band.held_bytes.div_ceil(square_bytes), Square::default());
            for &(address, len) in &extent.blocks {
                let start = base + (address.0 - extent.address.0) as usize;
                let rank = largest.iter().position(|&listed| listed == address).map(|n| n + 1);
                band.fill(start, start + len, square_bytes, rank);
            }
        }
        Self { square_bytes, held_bytes, bands }
    }

    pub fn render(&self) -> Markup {
        html! { div #map { @for (&stream, band) in &self.bands {
            @let live_bytes: usize = band.squares.iter().map(|square| square.live_bytes).sum();
            div.band {
                div.label {
                    @if stream < NAMED_STREAMS { "Stream " (stream) } @else { "Other streams" }
                    span { (Bytes(band.held_bytes - live_bytes)) " idle" }
                }
                (band.render(self.square_bytes))
            }
        } } }
    }
}

impl Band {
    fn fill(&mut self, start: usize, end: usize, square_bytes: usize, rank: Option<usize>) {
        for index in start / square_bytes..end.div_ceil(square_bytes) {
            let square = &mut self.squares[index];
            let bytes = end.min((index + 1) * square_bytes) - start.max(index * square_bytes);
            square.live_bytes += bytes;
            if 2 * bytes > square_bytes {
                square.rank = rank;
            }
        }
    }

    fn render(&self, square_bytes: usize) -> Markup {
        let corner = |index: usize| (index % COLUMNS * PITCH, index / COLUMNS * PITCH);
        // The left part of a square, in proportion to `bytes`, as a piece of a path.
        let part = |path: &mut String, index: usize, bytes: usize| {
            let ((x, y), width) = (corner(index), SIDE as f64 * bytes as f64 / square_bytes as f64);
            // A string takes every write.
            let _ = write!(path, "M{x} {y}h{width:.1}v{SIDE}H{x}z");
        };
        let (mut idle, mut live, mut listed) = (String::new(), String::new(), BTreeMap::new());
        for (index, square) in self.squares.iter().enumerate() {
            let held_bytes = square_bytes.min(self.held_bytes - index * square_bytes);
            if square.live_bytes < held_bytes {
                part(&mut idle, index, held_bytes);
            }
            let path = match square.rank {
                Some(rank) => &mut listed.entry(rank).or_insert((index, String::new())).1,
                None => &mut live,
            };
            part(path, index, square.live_bytes);
        }
        let height = self.squares.len().div_ceil(COLUMNS) * PITCH;
        html! {
            svg viewBox={ "0 0 " (COLUMNS * PITCH) " " (height) } aria-label="Pages" {
                path.idle d=(idle) {}
                path.live d=(live) {}
                @for (rank, (first, path)) in listed {
                    @let (x, y) = corner(first);
                    a href={ "#block-" (rank) } {
                        title { "Block " (rank) }
                        path.listed d=(path) {}
                        text x={ (x + SIDE / 2) ".5" } y=(y + SIDE - 3) { (rank) }
                    }
                }
            }
        }
    }
}
