//! The known faults of HIP's virtual memory, and the trials that find them.
//!
//! Distributions carry their own fixes, so an old version may be sound. Its faults are tried out wherever that is safe.

use pageloom_hal::{Backend, MemoryOptions, Result, VirtualMemoryBackend};
use pageloom_hip_sys::hipDeviceProp_tR0600;

use super::loader::Version;
use super::{FIRST_WITH_A_PROMPT_MAP, HipBackend};
use crate::call::text;
use crate::trial::{Trial, is_inconclusive};

/// It has mended both faults that the trial looks for.
const FIRST_THAT_NEEDS_NO_TRIAL: Version = Version(7, 12);
/// The pages of the trial. Their sizes differ, so that no order of adding them up gives each one's size.
const TRIAL_PAGES: [usize; 2] = [24 << 20, 8 << 20];
const TRIAL_BYTES: usize = TRIAL_PAGES[0] + TRIAL_PAGES[1];
/// Other processes change the free bytes too, so the majority of this many rounds decides.
const TRIAL_ROUNDS: usize = 3;

/// The name of the instruction set, such as `gfx942`.
fn architecture(properties: &hipDeviceProp_tR0600) -> String {
    text(&properties.gcnArchName).split(':').next().unwrap_or_default().into()
}

/// AMD warns that RDNA's first-level caches are not coherent between two addresses of one page. The
/// data centre's GPUs, which are `gfx9`, have no such warning.
pub(super) fn has_incoherent_aliases(properties: &hipDeviceProp_tR0600) -> bool {
    !architecture(properties).starts_with("gfx9")
}

impl HipBackend {
    pub(super) fn known_faults(&self, device: u32) -> Result<Vec<String>> {
        if !self.claims_virtual_memory(device)? {
            return Ok(Vec::new());
        }
        let mut faults = self.fatal_faults(device)?.to_vec();
        if !faults.is_empty() {
            return Ok(faults);
        }
        faults.push(
            "an unmap waits for the device's work, so Pageloom releases pages late, and holds more"
                .into(),
        );
        if self.0.version < FIRST_WITH_A_PROMPT_MAP {
            faults.push(
                "a map waits for the default stream's work, so each request for new pages does too"
                    .into(),
            );
        }
        if has_incoherent_aliases(&self.properties(device)?) {
            faults.push("this GPU's caches are not coherent between two addresses of a page, so aliasing is off".into());
        }
        Ok(faults)
    }

    /// The faults that make the device's virtual memory unusable. A trial that could not be made, as on a
    /// full device, is an error, and the next call makes it again.
    pub(super) fn fatal_faults(&self, device: u32) -> Result<&[String]> {
        let known = &self.0.fatal_faults[self.ordinal(device)? as usize];
        if let Some(faults) = known.get() {
            return Ok(faults);
        }
        let faults = match self.find_a_fatal_fault(device) {
            Err(error) if is_inconclusive(&error) => return Err(error),
            Err(error) => Some(format!("a trial mapping failed: {error}")),
            Ok(fault) => fault.map(String::from),
        };
        Ok(known.get_or_init(|| faults.into_iter().collect()))
    }

    fn find_a_fatal_fault(&self, device: u32) -> Result<Option<&'static str>> {
        // No trial could rule this race out, and no release is known to have mended it.
        if architecture(&self.properties(device)?) == "gfx1201" {
            return Ok(Some("on gfx1201, kernels can lose writes for 2 ms after a map"));
        }
        // A page is mapped for its owner first, and a peer can be added at any later time.
        if self.0.version == Version(7, 14) && self.device_count() > 1 {
            return Ok(Some("HIP 7.14 can corrupt a mapping when another GPU gets access to it"));
        }
        if self.0.version >= FIRST_THAT_NEEDS_NO_TRIAL {
            return Ok(None);
        }
        let free_bytes = || self.free_bytes(device).map(Option::unwrap_or_default);
        let mut rounds_with_a_return = 0;
        for _ in 0..TRIAL_ROUNDS {
            // SAFETY: the size is whole.
            let mut trial = unsafe { Trial::new(self, device, TRIAL_BYTES) }?;
            for size in TRIAL_PAGES {
                // SAFETY: the size is whole, the memory is new, and the reservation has room for it.
                unsafe { trial.add(self.create(device, size, MemoryOptions::default())?, size) }?;
                match trial.grant_access() {
                    Err(error) if size != TRIAL_PAGES[0] && !is_inconclusive(&error) => {
                        return Ok(Some(
                            "hipMemSetAccess refuses pages of different sizes in one reservation, which HIP 7.12 mends",
                        ));
                    }
                    granted => granted?,
                }
            }
            let before = free_bytes()?;
            trial.release_pages()?;
            if free_bytes()? >= before + TRIAL_BYTES / 2 {
                rounds_with_a_return += 1;
            }
        }
        if rounds_with_a_return <= TRIAL_ROUNDS / 2 {
            return Ok(Some(
                "released memory comes back only when its addresses are freed, which HIP 7.12 mends",
            ));
        }
        Ok(None)
    }
}
