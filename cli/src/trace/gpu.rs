//! What a profiler's trace says of the GPU that its job ran on.

use std::fmt;

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, SeqAccess, Visitor};

use super::check_device;

/// An entry of the trace's `deviceProperties`.
#[derive(Deserialize)]
pub struct Properties {
    pub id: Option<f64>,
    pub name: Option<String>,
    #[serde(rename = "totalGlobalMem")]
    pub total_bytes: Option<f64>,
}

/// Reads `deviceProperties`, and stops at the limit of devices.
pub struct Gpus;

impl<'de> DeserializeSeed<'de> for Gpus {
    type Value = Vec<Properties>;

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<Self::Value, D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Gpus {
    type Value = Vec<Properties>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of devices' properties")
    }

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut json: A) -> Result<Self::Value, A::Error> {
        let mut all = Vec::new();
        while let Some(properties) = json.next_element()? {
            check_device(all.len()).map_err(A::Error::custom)?;
            all.push(properties);
        }
        Ok(all)
    }
}

/// Names the device, if Pageloom cannot serve PyTorch on it. `device_type` is a `c10::DeviceType`.
pub fn unserved(device_type: i64) -> Option<&'static str> {
    match device_type {
        // CUDA, HIP and XPU.
        1 | 6 | 12 => None,
        13 => Some("an Apple GPU, with MPS"),
        15 => Some("an Intel Gaudi"),
        _ => Some("a device that is no GPU of NVIDIA, AMD or Intel"),
    }
}

/// Names the device, if Pageloom has an adapter for it that has run on no such GPU.
pub fn untried(device_type: i64, name: &str) -> Option<&'static str> {
    // PyTorch for ROCm can call its devices CUDA devices.
    let is_amd = ["AMD", "Radeon", "Instinct"].iter().any(|word| name.contains(word));
    match device_type {
        1 if !is_amd => None,
        1 | 6 => Some("an AMD GPU, with ROCm"),
        12 => Some("an Intel GPU"),
        _ => None,
    }
}
