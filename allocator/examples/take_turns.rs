//! Two processes that each keep 60% of one device live, and take turns at it. It needs no GPU.
//!
//! `cargo run --example take_turns`

use std::error::Error;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use pageloom::Allocator;
use pageloom::backends::HostBackend;
use pageloom::hal::{Bytes, Device};
use pageloom::neighbours::turn;

const DEVICE_BYTES: usize = 200 << 20;
const ROUNDS: u8 = 3;

/// Takes one turn for each line of its input, and prints a line after each.
fn work(file: &str, name: &str) -> Result<(), Box<dyn Error>> {
    // On a GPU, `pageloom::open_device(0)` takes the place of these two lines.
    let backend = HostBackend::builder().device_bytes(DEVICE_BYTES).shared_through(file).build()?;
    let device = Device::open(backend, 0)?;
    let (allocator, stream) = (Allocator::new(&device)?, device.create_stream()?);
    // SAFETY: the weights are used only within turns.
    unsafe { allocator.take_turns() };

    let mut weights = None;
    for (round, _) in (0..).zip(io::stdin().lines()) {
        let on_the_host = Bytes(allocator.stats().live_host_bytes);
        let _turn = turn()?;
        let weights = match &mut weights {
            Some(weights) => weights,
            None => weights.insert(allocator.allocate(DEVICE_BYTES / 10 * 6, &stream)?),
        };
        assert!(round == 0 || weights.read_to_vec(..)?.iter().all(|&byte| byte == round - 1));
        weights.fill(.., round)?;
        println!("{name}, turn {round}: {on_the_host} came back from the host");
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    use io::{BufRead, Write};

    if let [_, flag, file, name] = &env::args().collect::<Vec<_>>()[..]
        && flag == "--work"
    {
        return work(file, name);
    }
    let (file, mut workers) =
        (env::temp_dir().join(format!("take-turns-{}", std::process::id())), Vec::new());
    for name in ["first", "second"] {
        let mut command = Command::new(env::current_exe()?);
        workers.push(
            command
                .arg("--work")
                .arg(&file)
                .arg(name)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()?,
        );
    }
    for round in 0..ROUNDS {
        for worker in &mut workers {
            let mut line = String::new();
            writeln!(worker.stdin.as_ref().ok_or("no pipe")?)?;
            io::BufReader::new(worker.stdout.as_mut().ok_or("no pipe")?).read_line(&mut line)?;
            print!("{line}");
            assert_eq!(line.contains(" 0 B "), round == 0);
        }
    }
    for mut worker in workers {
        assert!(worker.wait()?.success());
    }
    Ok(fs::remove_file(file)?)
}
