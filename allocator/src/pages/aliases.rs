//! The aliases that are mapped, whether or not a block lies in them.
//!
//! An alias maps scattered pages at consecutive addresses. Each page also stays mapped at its own
//! address, its *home*. A page is in use through one address at a time: while a block lies in an alias,
//! the homes of its pages are not free.
//!
//! ```text
//! homes   [ a | live | b | live | live | c ]
//! alias   [ a | b | c ]
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::heap::Block;

pub(crate) struct Alias {
    /// The homes of its pages, in the order that it maps them.
    pub pages: Vec<Range<usize>>,
    /// The same homes, with neighbours of one page size joined.
    pub runs: Vec<Range<usize>>,
    /// The bytes of all its pages.
    pub size: usize,
    /// The homes that its block has, if a block lies in it.
    pub homes: Vec<Block>,
    /// The arena whose block was freed here last, and the epoch of that free.
    pub last_use: (usize, u64),
    /// Orders the aliases by when a block last came to lie in them.
    entered: u64,
}

#[derive(Default)]
pub(crate) struct Aliases {
    by_address: BTreeMap<usize, Alias>,
    /// The home of each page of each alias, with that alias's address.
    by_page: BTreeSet<(usize, usize)>,
    /// The same for first pages only.
    by_first_page: BTreeSet<(usize, usize)>,
    entry_count: u64,
}

impl Aliases {
    pub(crate) fn get(&self, address: usize) -> Option<&Alias> {
        self.by_address.get(&address)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, &Alias)> {
        self.by_address.iter().map(|(&address, alias)| (address, alias))
    }

    pub(crate) fn mapping_count(&self) -> usize {
        self.by_page.len()
    }

    /// The aliases whose first page has its home in `homes`.
    pub(crate) fn starting_in(
        &self,
        homes: &Range<usize>,
    ) -> impl Iterator<Item = (usize, &Alias)> {
        let found = self.by_first_page.range((homes.start, 0)..(homes.end, 0));
        found.map(|&(_, address)| (address, &self.by_address[&address]))
    }

    pub(crate) fn add(&mut self, address: usize, pages: Vec<Range<usize>>) {
        self.by_page.extend(pages.iter().map(|home| (home.start, address)));
        self.by_first_page.insert((pages[0].start, address));
        let (runs, size, homes) = (runs_of(&pages), pages.iter().map(Range::len).sum(), Vec::new());
        self.by_address
            .insert(address, Alias { pages, runs, size, homes, last_use: (0, 0), entered: 0 });
    }

    /// Notes that a block, which has the `homes`, lies in the alias at `address`.
    pub(crate) fn enter(&mut self, address: usize, homes: Vec<Block>) {
        self.entry_count += 1;
        let alias = self.by_address.get_mut(&address).expect("a planned alias is mapped");
        (alias.homes, alias.entered) = (homes, self.entry_count);
    }

    /// Undoes `enter`, and returns the homes.
    pub(crate) fn leave(&mut self, address: usize, last_use: (usize, u64)) -> Vec<Block> {
        let alias = self.by_address.get_mut(&address).expect("an alias with a block is mapped");
        alias.last_use = last_use;
        std::mem::take(&mut alias.homes)
    }

    /// Ends each alias before its first page in `homes`. Returns the addresses that are to be unmapped.
    ///
    /// A block always uses an alias from its start. So if no work uses those pages, none uses the
    /// alias's later pages through it either.
    pub(crate) fn forget_pages(&mut self, homes: &Range<usize>) -> Vec<Range<usize>> {
        self.forget_pages_but_in(None, homes)
    }

    /// The alias whose block uses the page at `home`, and the page's address in it. `len_of` gives a home's length.
    pub(crate) fn place_in_use(
        &self,
        home: usize,
        len_of: impl Fn(Block) -> usize,
    ) -> Option<(usize, usize)> {
        self.by_page.range((home, 0)..(home + 1, 0)).find_map(|&(_, address)| {
            let alias = &self.by_address[&address];
            let offset: usize =
                alias.pages.iter().take_while(|page| page.start != home).map(Range::len).sum();
            (offset < alias.homes.iter().map(|&home| len_of(home)).sum())
                .then_some((address, address + offset))
        })
    }

    /// As `forget_pages`, but the alias at `spared` stays whole.
    pub(crate) fn forget_pages_but_in(
        &mut self,
        spared: Option<usize>,
        homes: &Range<usize>,
    ) -> Vec<Range<usize>> {
        let mut forgotten = Vec::new();
        while let Some(&(_, address)) = self
            .by_page
            .range((homes.start, 0)..(homes.end, 0))
            .find(|(_, address)| Some(*address) != spared)
        {
            let pages = &self.by_address[&address].pages;
            let kept = pages.iter().take_while(|page| !homes.contains(&page.start)).count();
            forgotten.push(self.truncate(address, kept));
        }
        forgotten
    }

    /// Forgets aliases that `is_unused`, the least recently entered first, until at most `keep` mappings
    /// are left. Returns the addresses that are to be unmapped.
    pub(crate) fn evict(
        &mut self,
        keep: usize,
        is_unused: impl Fn(&Alias) -> bool,
    ) -> Vec<Range<usize>> {
        let mut forgotten = Vec::new();
        if self.mapping_count() > keep {
            let unused =
                self.iter().filter(|(_, alias)| alias.homes.is_empty() && is_unused(alias));
            let mut unused: Vec<_> =
                unused.map(|(address, alias)| (alias.entered, address)).collect();
            unused.sort_unstable();
            for (_, address) in unused {
                if self.mapping_count() > keep {
                    forgotten.push(self.truncate(address, 0));
                }
            }
        }
        forgotten
    }

    fn truncate(&mut self, address: usize, page_count: usize) -> Range<usize> {
        let alias = self.by_address.get_mut(&address).expect("an indexed alias is mapped");
        let (first, gone) = (alias.pages[0].start, alias.pages.split_off(page_count));
        let end = address + alias.size;
        (alias.runs, alias.size) =
            (runs_of(&alias.pages), alias.pages.iter().map(Range::len).sum());
        let start = address + alias.size;
        if page_count == 0 {
            self.by_address.remove(&address);
            self.by_first_page.remove(&(first, address));
        }
        for home in &gone {
            self.by_page.remove(&(home.start, address));
        }
        start..end
    }
}

fn runs_of(pages: &[Range<usize>]) -> Vec<Range<usize>> {
    let runs = pages.chunk_by(|low, high| low.end == high.start && low.len() == high.len());
    runs.map(|run| run[0].start..run[run.len() - 1].end).collect()
}
