//! The streams that a plain allocation or a whole mapping is used on.

use pageloom_hal::Stream;

use super::ResourceId;
use crate::AllocatorBackend;
use crate::lane::add_other;
use crate::loans::{Loan, Loans, Pending};
use crate::marker::Marker;

pub(super) struct Users<B: AllocatorBackend> {
    own: Stream<B>,
    others: Vec<Stream<B>>,
}

impl<B: AllocatorBackend> Users<B> {
    pub(super) fn new(own: &Stream<B>) -> Self {
        Self { own: own.clone(), others: Vec::new() }
    }

    pub(super) fn add(&mut self, stream: &Stream<B>) {
        add_other(&mut self.others, &self.own, stream);
    }

    /// Queues `loan`, to be given back when all these streams have passed this point.
    pub(super) fn give_back(&self, loan: Loan<B>, owner: ResourceId, loans: &Loans<B>) {
        let streams = self.others.iter().chain([&self.own]);
        let markers = streams.map(|stream| Marker::record(stream, None)).collect();
        let stream = self.others.is_empty().then(|| self.own.id());
        loans.push(Pending { loan, owner, stream }, markers);
    }
}
