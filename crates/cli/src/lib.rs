//! The `cloister` command. It is a library too, so that the Python package can carry it.

#![warn(missing_docs)]
// A build without some commands leaves a few shared helpers unused.
#![cfg_attr(not(all(feature = "cluster", feature = "sandbox")), allow(dead_code, unused_variables))]

mod arguments;
mod bucket;
mod commands;
mod console;
mod hosting;
mod paging;
mod runtime;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use console::Console;

/// Machine learning on machines that nobody trusts.
#[derive(Parser)]
#[command(name = "cloister", bin_name = "cloister", version, after_help = EXIT_CODES)]
struct Cli {
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

const EXIT_CODES: &str = "Exit codes: 0 done, 1 the environment failed, 2 bad usage or input, \
                          3 integrity or attestation failed, 4 does not fit the budget.";

#[derive(Subcommand)]
enum Command {
    /// Try everything on this machine: seal, deploy, serve and call, all simulated
    Dev(commands::dev::Args),
    /// Encrypt a model into a sealed file
    Seal(commands::seal::Args),
    /// Decrypt a sealed model to ONNX, or a language model to the form that it was sealed from
    Unseal(commands::unseal::Args),
    /// Change a sealed file's key or cipher, with no plaintext on disk
    Rekey(commands::rekey::Args),
    /// Show whether a model fits a memory budget, and the smallest budget that works
    Plan(commands::plan::Args),
    /// Run a sealed model on this machine, with its key
    Run(commands::run::Args),
    /// Create an owner's identity and a trust file
    Init(commands::init::Args),
    /// Attest the key service, and give it a service's model keys and settings
    Deploy(commands::deploy::Args),
    /// List, share, change, roll back, move and delete an owner's services
    Services(commands::services::Args),
    /// Run a replica of the key service
    Keys(commands::keys::Args),
    /// Run a model server
    Serve(commands::serve::Args),
    /// Check a server, or a replica of the key service, against the trust file
    Verify(commands::verify::Args),
    /// Attest a server and call one of its models
    Infer(commands::infer::Args),
    /// Check which model gave an answer, offline
    Receipt(commands::receipt::Args),
    /// Verify a service's audit log, and list or export its calls
    Audit(commands::audit::Args),
    /// Attest a server and talk to its language model, one line for each message
    Chat(commands::chat::Args),
    /// Attest a server on behalf of stock clients, and forward their plain HTTP and gRPC
    Proxy(commands::proxy::Args),
    /// Send traffic to a server, and report throughput and latency
    Load(commands::load::Args),
    /// Prepare data sets for training
    #[command(subcommand)]
    Data(commands::data::Args),
    /// Train a model on sealed data, on this machine. Repeat the command to resume
    Train(Box<commands::train::Args>),
    /// Train in an attested enclave, on a host that holds no key
    #[command(subcommand)]
    Runs(commands::runs::Args),
    /// Compute on several parties' files, under one policy
    #[command(subcommand)]
    #[cfg(feature = "sandbox")]
    Job(commands::job::Args),
    /// Register jobs as functions, and start instances of them
    #[command(subcommand)]
    #[cfg(feature = "cluster")]
    Functions(commands::functions::Args),
    /// Check a saved quote, report or attestation document
    Evidence(commands::evidence::Args),
    /// Show which TEEs this machine offers
    Doctor(commands::doctor::Args),
    /// Fetch Intel's and AMD's collateral for this host's enclaves
    Collateral(commands::collateral::Args),
    /// Carry network traffic and sealed files for an enclave that has only vsock
    Relay(commands::relay::Args),
    /// Run one role of `cloister-enclave` from a settings file, on the simulated platform
    #[cfg(feature = "sandbox")]
    Simulate(commands::simulate::Args),
    /// Monitor paging and balance servers, on the machines that run enclaves
    #[command(subcommand)]
    #[cfg(feature = "cluster")]
    Fleet(commands::fleet::Args),
}

/// Runs a command line, whose first element is the program's name, and returns its exit code.
/// `itself` is the command that starts this program again, for commands that spawn copies of it.
pub fn main(arguments: impl IntoIterator<Item = OsString>, itself: Vec<OsString>) -> u8 {
    let cli = match Cli::try_parse_from(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    let console = Console { json: cli.json, version: None };
    let is_about_checks = matches!(cli.command, Command::Verify(_) | Command::Evidence(_));
    let done = match cli.command {
        Command::Dev(args) => args.run(console),
        Command::Seal(args) => args.run(console),
        Command::Unseal(args) => args.run(console),
        Command::Plan(args) => args.run(console),
        Command::Run(args) => args.run(console),
        Command::Init(args) => args.run(console),
        Command::Deploy(args) => args.run(console),
        Command::Keys(args) => args.run(console),
        Command::Serve(args) => args.run(console),
        Command::Verify(args) => args.run(console),
        Command::Infer(args) => args.run(console),
        Command::Rekey(args) => args.run(console),
        Command::Receipt(args) => args.run(console),
        Command::Audit(args) => args.run(console),
        Command::Chat(args) => args.run(console),
        Command::Services(args) => args.run(console),
        Command::Evidence(args) => args.run(console),
        Command::Doctor(args) => args.run(console),
        Command::Collateral(args) => args.run(console),
        Command::Proxy(args) => args.run(console),
        Command::Load(args) => args.run(console),
        Command::Data(args) => args.run(console),
        Command::Train(args) => args.run(console),
        Command::Runs(args) => args.run(console),
        #[cfg(feature = "sandbox")]
        Command::Job(args) => args.run(console),
        #[cfg(feature = "cluster")]
        Command::Functions(args) => args.run(console, itself),
        #[cfg(feature = "sandbox")]
        Command::Simulate(args) => args.run(),
        #[cfg(feature = "cluster")]
        Command::Fleet(args) => args.run(console, itself),
        Command::Relay(args) => args.run(console),
    };
    done.map_or_else(
        |error| {
            if is_about_checks && error.checks().failure().is_some() {
                console::note(error.checks());
            }
            console::note(format_args!("error: {error}"));
            error.kind().exit_code()
        },
        |()| 0,
    )
}
