//! The folder that goes first on a program's library path. It is made once for each library and driver.
//!
//! | file | what it is |
//! |---|---|
//! | `libcuda.so.1`, `libcuda.so` | the shim, which depends on the next two |
//! | `libpageloom-run.so` | a copy of Pageloom's library |
//! | `libpageloom-cuda-driver.so` | a link to the real driver |

use std::ffi::{CStr, OsStr, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use object::read::elf::{ElfFile64, Sym};
use object::{Endianness, elf};
use pageloom::backends::CudaBackend;

use crate::failure::Failure;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so.1"));

/// Makes `command` load the shim in place of the CUDA driver. Returns false if the machine has no such driver.
pub(super) fn put_under(command: &mut Command) -> Result<bool, Failure> {
    let Some(driver) = driver() else { return Ok(false) };
    let (library, cache) = (library()?, cache());
    let folder = folder(&cache, &library, &driver).map_err(|error| {
        let cache = cache.display();
        Failure::BadInput(format!("cannot write to {cache}: {error}. Set PAGELOOM_CACHE to a folder where programs can be written and run"))
    })?;
    let others = env::var_os("LD_LIBRARY_PATH").filter(|path| !path.is_empty());
    let paths =
        env::join_paths([folder].into_iter().chain(others.iter().flat_map(env::split_paths)));
    command.env(
        "LD_LIBRARY_PATH",
        paths.map_err(|error| Failure::BadInput(format!("PAGELOOM_CACHE: {error}")))?,
    );
    Ok(true)
}

fn driver() -> Option<PathBuf> {
    let path = object_around(CudaBackend::function(c"cuInit"))?;
    // Under another `pageloom run`, that is the link in its folder.
    if path.ends_with(CudaBackend::DRIVER_BEHIND_THE_SHIM) {
        path.read_link().ok()
    } else {
        std::path::absolute(path).ok()
    }
}

/// The file of the loaded object that has `address`.
fn object_around(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the loader only looks the address up. If it succeeds, it has filled in the object's name.
    unsafe {
        let mut object = std::mem::zeroed::<libc::Dl_info>();
        let is_found = !address.is_null() && libc::dladdr(address, &mut object) != 0;
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(object.dli_fname).to_bytes()).into())
    }
}

/// The Python package's extension, if the command runs in that. Otherwise the library beside the command.
fn library() -> Result<PathBuf, Failure> {
    if let Some(extension) =
        object_around(SHIM.as_ptr().cast()).filter(|it| it.extension() == Some("so".as_ref()))
    {
        return Ok(extension);
    }
    let library = env::current_exe().unwrap_or_default().with_file_name("pageloom-library");
    if !library.is_file() {
        return Err(Failure::BadInput(format!(
            "`run` needs {}, which `cargo build` and `cargo install` put beside the command",
            library.display()
        )));
    }
    Ok(library)
}

/// The same folder as the Python package's adapters have.
fn cache() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || {
        variable("XDG_CACHE_HOME")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
    };
    variable("PAGELOOM_CACHE").unwrap_or_else(|| caches().join("pageloom"))
}

fn folder(cache: &Path, library: &Path, driver: &Path) -> io::Result<PathBuf> {
    let (file, mut hasher) = (library.metadata()?, DefaultHasher::new());
    (SHIM, library, file.len(), file.modified()?, driver).hash(&mut hasher);
    let folder = std::path::absolute(cache)?.join(format!("run-{:016x}", hasher.finish()));
    if folder.exists() {
        return Ok(folder);
    }
    // Several ranks may start at once, so each fills a folder of its own and renames that.
    fs::create_dir_all(cache)?;
    let own = tempfile::Builder::new()
        .permissions(fs::Permissions::from_mode(0o755))
        .tempdir_in(cache)?;
    fs::write(own.path().join("libcuda.so.1"), SHIM)?;
    symlink("libcuda.so.1", own.path().join("libcuda.so"))?;
    fs::write(
        own.path().join("libpageloom-run.so"),
        without_a_need_for_python(fs::read(library)?)?,
    )?;
    symlink(driver, own.path().join(CudaBackend::DRIVER_BEHIND_THE_SHIM))?;
    match fs::rename(own.path(), &folder) {
        Err(error) if !folder.exists() => Err(error),
        _ => Ok(folder),
    }
}

/// Makes the library's references to Python weak. The package's extension then loads into any program, whose calls
/// never reach the Python module in it.
fn without_a_need_for_python(mut library: Vec<u8>) -> io::Result<Vec<u8>> {
    let file = ElfFile64::<Endianness>::parse(&*library).map_err(io::Error::other)?;
    let (table, mut places) = (file.elf_dynamic_symbol_table(), Vec::new());
    for symbol in table.iter().filter(|symbol| symbol.is_undefined(file.endian())) {
        let name = table.symbol_name(file.endian(), symbol).map_err(io::Error::other)?;
        if name.starts_with(b"Py") || name.starts_with(b"_Py") {
            places.push((&raw const symbol.st_info).addr() - library.as_ptr().addr());
        }
    }
    for place in places {
        // The high half of that byte is the symbol's binding.
        library[place] = library[place] & 0xf | elf::STB_WEAK.0 << 4;
    }
    Ok(library)
}
