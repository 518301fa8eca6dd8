//! Keeps a set of peers' access to a set of mappings up to date.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Access, Address, Device, Result, VirtualMemoryBackend};

/// Peers, and the mappings that all of them can reach, whichever came first. Clones share it.
///
/// A mapping [joins](crate::Mapping::join) a group, and leaves it when it is unmapped. A peer gets
/// the access that the mapping's own device had when it joined.
pub struct PeerGroup<B>(Arc<Inner<B>>);

struct Inner<B> {
    device: Device<B>,
    members: Mutex<Members<B>>,
}

struct Members<B> {
    peers: Vec<Device<B>>,
    mappings: BTreeMap<Address, Grant>,
}

/// What a peer gets of one mapping.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub address: Address,
    pub size: usize,
    pub access: Access,
}

impl<B: VirtualMemoryBackend> PeerGroup<B> {
    /// An empty group for mappings of `device`.
    pub fn new(device: &Device<B>) -> Self {
        let members = Mutex::new(Members { peers: Vec::new(), mappings: BTreeMap::new() });
        Self(Arc::new(Inner { device: device.clone(), members }))
    }

    /// Gives `peer` access to every mapping, and says whether it is new to the group.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if `peer` cannot reach this device's memory,
    /// or the driver's error. The peer then has no access.
    pub fn add(&self, peer: &Device<B>) -> Result<bool> {
        let mut members = self.members()?;
        if *peer == self.0.device || members.peers.contains(peer) {
            return Ok(false);
        }
        self.0.device.check_accessible_from(peer)?;
        let granted = members.mappings.values().try_for_each(|&each| self.grant(each, peer));
        granted.inspect_err(|_| self.revoke_all(&members, peer))?;
        members.peers.push(peer.clone());
        Ok(true)
    }

    /// Undoes an [`add`](Self::add), before the peer has any work on the mappings.
    pub fn remove(&self, peer: &Device<B>) {
        if let Ok(mut members) = self.members()
            && members.peers.contains(peer)
        {
            members.peers.retain(|other| other != peer);
            self.revoke_all(&members, peer);
        }
    }

    /// The peers that it has now.
    pub fn peers(&self) -> Result<Vec<Device<B>>> {
        Ok(self.members()?.peers.clone())
    }

    pub(crate) fn device(&self) -> &Device<B> {
        &self.0.device
    }

    pub(crate) fn enter(&self, mapping: Grant) -> Result<()> {
        let mut members = self.members()?;
        members.peers.iter().try_for_each(|peer| self.grant(mapping, peer))?;
        members.mappings.insert(mapping.address, mapping);
        Ok(())
    }

    /// Runs `unmap` while no peer can be added, and forgets the mapping if that succeeds.
    pub(crate) fn leave(&self, address: Address, unmap: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut members = self.members()?;
        unmap().map(|()| _ = members.mappings.remove(&address))
    }

    fn revoke_all(&self, members: &Members<B>, peer: &Device<B>) {
        for &mapping in members.mappings.values() {
            // Access that cannot be taken away does no harm.
            let _ = self.grant(Grant { access: Access::None, ..mapping }, peer);
        }
    }

    /// The caller holds the lock on the members.
    fn grant(&self, Grant { address, size, access }: Grant, peer: &Device<B>) -> Result<()> {
        // SAFETY: the range is one mapping, which needs that lock to be unmapped, or is borrowed by
        // `Mapping::join`. `add` checked the peer, which gains access or has not used it yet.
        self.0.device.counted_call(|backend, index| unsafe {
            backend.set_access(index, address, size, peer.index(), access)
        })
    }

    fn members(&self) -> Result<MutexGuard<'_, Members<B>>> {
        // In a forked child the lock may be held by a thread that is not there.
        self.0.device.process().check()?;
        Ok(self.0.members.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<B> Clone for PeerGroup<B> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}
