fn main() -> std::process::ExitCode {
    cloister_platform::code::map_sparingly();
    cloister_cli::main(std::env::args_os()).into()
}
