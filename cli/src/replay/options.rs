//! A replay's arguments, and the device that they name.

use clap::{Args, value_parser};
use pageloom::Device;
use pageloom::backends::{BackendKind, Choice, HostBackend};

use crate::conf::Conf;
use crate::failure::Failure;
use crate::note;
use crate::size::{self, Cap};
use crate::trace::Source;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub source: Source,

    /// auto, or a name from `pageloom devices` [default: $PAGELOOM_BACKEND, or auto]
    #[arg(long, value_name = "B")]
    backend: Option<String>,

    /// The backend's device to replay on
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,

    /// How often to replay the trace, on one allocator
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub passes: u32,

    /// The most memory to hold: bytes (20GiB), or a multiple of the peak live bytes (1.02x)
    #[arg(long, value_name = "SIZE|RATIO", value_parser = Cap::parse)]
    pub cap: Option<Cap>,

    #[command(flatten)]
    pub conf: Conf,

    /// Give each page one address at a time, as on Intel's GPUs
    #[arg(long)]
    pub no_aliasing: bool,

    /// Keep each stream's work N events behind, as a GPU's is (host backend)
    #[arg(long, value_name = "N")]
    lag: Option<u64>,

    /// The size of the device (host backend) [default: 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    device_size: Option<usize>,

    /// Write a pattern into each block, at both ends and in each 2 MiB, and check it at the free
    #[arg(long)]
    pub verify: bool,

    /// Print the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

impl Options {
    /// The device and, with `--lag`, the backend whose clock each event must move.
    pub fn open_device(&self) -> Result<(Device, Option<HostBackend>), Failure> {
        let choice = self
            .backend
            .as_deref()
            .map_or_else(Choice::from_env, Choice::named)
            .map_err(Failure::in_setup)?;
        if !choice.passed_over.is_empty() {
            note(format_args!("chose the backend {choice}"));
        }
        if choice.kind != BackendKind::Host {
            if self.lag.is_some() || self.device_size.is_some() {
                let message =
                    format!("--lag and --device-size need --backend host, not {}", choice.kind);
                return Err(Failure::BadInput(message));
            }
            return Ok((
                pageloom::open_device_of(choice.backend, self.device).map_err(Failure::in_setup)?,
                None,
            ));
        }
        let mut host =
            HostBackend::builder().aliasing(!self.no_aliasing).lag(self.lag.unwrap_or(0));
        if let Some(bytes) = self.device_size {
            host = host.device_bytes(bytes);
        }
        let host = host.build().map_err(Failure::in_setup)?;
        let device = Device::open(host.clone().into(), self.device).map_err(Failure::in_setup)?;
        Ok((device, self.lag.map(|_| host)))
    }
}
