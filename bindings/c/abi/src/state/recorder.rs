//! Records a job's allocations in the file that `PAGELOOM_TRACE` names.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use pageloom::resource::TraceWriter;
use pageloom::{Address, Allocator, Error, ErrorKind, Result, Stream};

use super::gzip::WholeGzip;
use super::process::{lock, say};

/// Each row goes to the file at once, so that a crash loses none.
pub(crate) struct Recorder {
    writer: TraceWriter,
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    live: HashMap<Address, Block>,
    has_failed: bool,
}

struct Block {
    len: usize,
    own_stream: u64,
    /// The stream that the block's free row names. If it is not `own_stream`, the block was also used
    /// there.
    last_stream: u64,
}

impl Recorder {
    pub(crate) fn from_env(device: i32) -> Result<Option<Self>> {
        let Some(path) = std::env::var_os("PAGELOOM_TRACE").filter(|path| !path.is_empty()) else {
            return Ok(None);
        };
        let (path, file) = create(Path::new(&path), device).map_err(|error| {
            Error::invalid(format!("PAGELOOM_TRACE: cannot write {}: {error}", path.display()))
        })?;
        let writer =
            match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz")) {
                true => TraceWriter::new(WholeGzip::new(file)),
                false => TraceWriter::new(file),
            };
        let recorder = Self { writer, path, state: Mutex::default() };
        recorder.flush(&mut lock(&recorder.state));
        Ok(Some(recorder))
    }

    #[cold]
    pub(crate) fn allocated(&self, result: Result<Address, &Error>, len: usize, stream: &Stream) {
        let (mut state, id) = (lock(&self.state), stream.id());
        match result {
            Ok(address) => {
                state.live.insert(address, Block { len, own_stream: id, last_stream: id });
                self.writer.allocated(address, len, id);
            }
            Err(error) if error.kind() == ErrorKind::OutOfMemory => self.writer.failed(len, id),
            Err(_) => {}
        }
        self.flush(&mut state);
    }

    /// Tells `pageloom run --report` how much memory the job could have held when a request failed. The
    /// trace has no column for that figure, so it goes to a `.room` file.
    #[cold]
    pub(crate) fn note_room(&self, allocator: &Allocator) {
        if std::env::var_os("_PAGELOOM_REPORT").is_some() {
            let (stats, free) = (allocator.stats(), allocator.device().free_bytes().ok().flatten());
            let room = free.map_or(usize::MAX, |free| stats.held_bytes + free).min(stats.cap_bytes);
            // A failed write is harmless: the report then says that the figure is missing.
            _ = std::fs::write(self.path.with_extension("room"), room.to_string());
        }
    }

    #[cold]
    pub(crate) fn used_on(&self, address: Address, stream: &Stream) {
        let mut state = lock(&self.state);
        if let Some(block) =
            state.live.get_mut(&address).filter(|block| block.own_stream != stream.id())
        {
            block.last_stream = stream.id();
        }
    }

    /// Call it before the free, since another thread can get the same address afterwards.
    #[cold]
    pub(crate) fn freeing(&self, address: Address) {
        let mut state = lock(&self.state);
        if let Some(block) = state.live.remove(&address) {
            self.writer.freed(address, block.len, block.last_stream);
            self.flush(&mut state);
        }
    }

    fn flush(&self, state: &mut State) {
        if let Err(error) = self.writer.flush()
            && !std::mem::replace(&mut state.has_failed, true)
        {
            say(format_args!(
                "cannot write the trace {}, so it ends here: {error}",
                self.path.display()
            ));
        }
    }
}

/// Opens `path`. If that file already has a trace, or is being recorded to, creates a new file beside it.
fn create(path: &Path, device: i32) -> io::Result<(PathBuf, File)> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    // SAFETY: the descriptor is open.
    let is_taken = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0
        && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
    if !is_taken && file.metadata()?.len() == 0 {
        return Ok((path.into(), file));
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let (stem, extensions) = name.split_at(name.find('.').unwrap_or(name.len()));
    // Processes in different containers can have the same process id.
    let mut stem = format!("{stem}-{}-{device}", std::process::id());
    loop {
        let beside = path.with_file_name(format!("{stem}{extensions}"));
        match File::create_new(&beside) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => stem += "+",
            created => {
                let (path, place) = (path.display(), beside.display());
                say(format_args!("{path} has a trace already, so this one goes to {place}"));
                return Ok((beside, created?));
            }
        }
    }
}
