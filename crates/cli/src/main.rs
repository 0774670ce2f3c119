//! The `cloister` program.

use cloister_platform::code::{Grain, map_sparingly};

fn main() -> std::process::ExitCode {
    // A server runs the most code, and shares the allowance with its connections.
    let command = std::env::args_os().skip(1).find(|argument| argument != "--json");
    map_sparingly(if command == Some("serve".into()) { Grain::Fine } else { Grain::Coarse });
    let itself = std::env::current_exe().unwrap_or_else(|_| "cloister".into());
    cloister_cli::main(std::env::args_os(), vec![itself.into()]).into()
}
