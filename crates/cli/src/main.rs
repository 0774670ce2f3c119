fn main() -> std::process::ExitCode {
    cloister_cli::main(std::env::args_os()).into()
}
