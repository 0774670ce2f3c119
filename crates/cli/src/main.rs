//! The `cloister` program.

fn main() -> std::process::ExitCode {
    cloister_platform::code::map_sparingly();
    let itself = std::env::current_exe().unwrap_or_else(|_| "cloister".into());
    cloister_cli::main(std::env::args_os(), vec![itself.into()]).into()
}
