//! The `pageloom` command.

fn main() -> std::process::ExitCode {
    pageloom_cli::run(std::env::args_os()).into()
}
