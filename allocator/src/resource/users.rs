//! The streams that a plain allocation, a whole mapping or a growable buffer is used on.

use pageloom_hal::Stream;

use super::ResourceId;
use crate::AllocatorBackend;
use crate::lane::add_other;
use crate::order::point::Marker;
use crate::page_pool::own_memory::{Loan, Loans, Pending};

pub(crate) struct Users<B: AllocatorBackend> {
    own: Stream<B>,
    others: Vec<Stream<B>>,
}

impl<B: AllocatorBackend> Users<B> {
    pub(crate) fn new(own: &Stream<B>) -> Self {
        Self { own: own.clone(), others: Vec::new() }
    }

    pub(crate) fn own(&self) -> &Stream<B> {
        &self.own
    }

    pub(crate) fn add(&mut self, stream: &Stream<B>) {
        add_other(&mut self.others, &self.own, stream);
    }

    /// Queues `loan`, to be given back when all these streams have passed this point.
    pub(crate) fn give_back(&self, loan: Loan<B>, owner: ResourceId, loans: &Loans<B>) {
        self.give_back_all(vec![loan], owner, loans);
    }

    pub(crate) fn give_back_all(&self, all: Vec<Loan<B>>, owner: ResourceId, loans: &Loans<B>) {
        let streams = self.others.iter().chain([&self.own]).filter(|_| !all.is_empty());
        let markers: Vec<_> = streams.map(|stream| Marker::record(stream, None)).collect();
        let stream = self.others.is_empty().then(|| self.own.id());
        for loan in all {
            loans.push(Pending { loan, owner, stream }, markers.clone());
        }
    }
}
