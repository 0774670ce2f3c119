//! Every role in one process, speaking the real protocol over loopback.

use std::fs;
use std::future::pending;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_attest::Policy;
use cloister_client::proxy::{self, User};
use cloister_client::{Caller, Connector, ErrorKind, Service, Trust};
use cloister_keys::storage::{self, Storage};
use cloister_keys::{KeyService, Replica};
use cloister_net::{Endpoint, Listener, users};
use cloister_owner::Error;
use cloister_owner::local::{self, ImportOptions, SealOptions};
use cloister_owner::services::{DeployOptions, ModelFile, OwnerClient, ServiceSettings};
use cloister_platform::simulated::Simulated;
use cloister_protocol::{AttestationContext, Prover};
use cloister_serve::ServerOptions;
use cloister_vault::{Access, AtomicFile, Error as VaultError, FolderStore, KeyFile};
use serde_json::json;

use super::request::{RequestArgs, choose_model};
use crate::arguments::{BudgetArgs, ImportArgs};
use crate::console::{self, Console};
use crate::runtime;

const HEADING: &str = "Written by `cloister dev`, which replaces it at each start.";
const ANY_PORT: &str = "127.0.0.1:0";

#[derive(clap::Args)]
pub struct Args {
    /// Models in any format that `seal` accepts, or sealed models with their keys beside them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    /// Talk to a language model on standard input, as `cloister chat` does
    #[arg(long, conflicts_with_all = ["inputs", "prompt", "texts", "output", "draw"])]
    chat: bool,
    /// The model to call, if there are several
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    budget: BudgetArgs,
    /// Keep the sealed files, keys and state here [default: a temporary folder]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The server's port on 127.0.0.1 [default: a free one]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    /// The port of the OpenAI API on 127.0.0.1 [default: a free one]
    #[arg(long, value_name = "PORT", default_value_t = 0, hide_default_value = true)]
    openai_port: u16,
    #[command(flatten)]
    import_args: ImportArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        runtime::block_on(async {
            // Caught from the start, so that a temporary folder never outlives the command.
            let stopped = runtime::stopped()?;
            let answers = !self.request.is_empty();
            tokio::select! {
                done = self.start(console) => done,
                () = stopped => if answers { Err(Error::new(ErrorKind::System, "interrupted")) } else { Ok(()) },
            }
        })
    }

    async fn start(mut self, console: Console) -> Result<(), Error> {
        // --preprocess also applies to the call, in case the model is already sealed.
        self.request.preprocess_args.preprocess = self.import_args.preprocess.clone();
        console::warn_if_simulated(true);
        let (prover, capacity) = (simulated()?, self.budget.capacity()?);
        // Refuse wrong settings before the models are sealed.
        match self.chat {
            true => drop(self.request.generation.options()?),
            false => drop(self.request.prompt()?),
        }
        self.models.iter().try_for_each(|model| self.request.protect(model))?;
        let (folder, _temporary) = folder(self.dir.as_deref())?;
        let _lock = lock(&folder)?;
        let (policy, storage) =
            (Policy::only(prover.measurement().clone()), private_store(&folder.join("store"))?);
        let key_service = KeyService::open(Replica {
            prover,
            storage,
            peers: Vec::new(),
            policy: None,
            owners: Vec::new(),
        })
        .await?;
        let files = seal_all(&self.models, &self.import_args.into(), &folder)?;

        let (listener, keys) = listen_privately(ANY_PORT).await?;
        tokio::spawn(key_service.serve(listener));
        let keys: Endpoint = keys.parse().map_err(Error::input)?;
        let trust = Trust::new(folder.join("trust.toml"), keys.clone(), policy);
        trust.save(HEADING)?;
        let _ = fs::remove_dir_all(trust.seen_folder());
        KeyFile::Identity.load_or_create(&trust.identity_path())?;
        let settings = ServiceSettings { public: Some(true), ..ServiceSettings::default() };
        let models = files.iter().cloned().map(ModelFile::at).collect();
        let options = DeployOptions { name: "dev", models, settings, ..DeployOptions::default() };
        let deployed = OwnerClient::new(trust.clone(), None)?.deploy(options).await?;
        console::note(format_args!("attested the key service at {keys} and deployed to it"));

        let (service, store) = (deployed.deployment.service.clone(), Arc::new(FolderStore(files)));
        let server = super::serve::open(ServerOptions {
            prover: simulated()?,
            keys,
            service,
            store,
            audit: None,
            capacity,
        })
        .await?;
        let (listener, url) = listen_privately(&format!("127.0.0.1:{}", self.port)).await?;
        console::note(format_args!(
            "a server proved its measurement and got the keys; its memory budget is {}",
            self.budget.memory
        ));
        let certificate = folder.join("certificate.pem");
        AtomicFile::save(&certificate, Access::Usual, deployed.to_pem().as_bytes())?;

        if self.request.is_empty() && !self.chat {
            let (metrics, at) = runtime::listen("http", ANY_PORT).await?;
            let address = format!("127.0.0.1:{}", self.openai_port);
            let (proxy_listener, proxy_url) = runtime::listen("http", &address).await?;
            let grpc = listener.address.clone();
            tokio::spawn(server.serve(listener, Some(metrics), pending()));
            let endpoints = vec![url.parse().map_err(Error::input)?];
            let (connector, _) =
                Connector::open(endpoints, Trust::load(&trust.path)?, Caller::default()).await?;
            let user = users::own().map_err(runtime::system("tell which user connects"))?;

            let (certificate, trust, openai) =
                (certificate.to_string_lossy(), trust.path.to_string_lossy(), proxy_url + "/v1");
            let json = json!({"url": url, "grpc": grpc, "openai": openai, "certificate": certificate, "trust": trust, "metrics": at + "/metrics"});
            console.result(&json, || {
                format!(
                    "serving at {url} with trust file {trust} and certificate {certificate}\n\
                     the OpenAI API is at {openai}"
                )
            })?;
            match proxy::serve(connector, proxy_listener, vec![User::Id(user)]).await {}
        }
        tokio::spawn(server.serve(listener, None, pending()));
        let endpoint = url.parse().map_err(Error::input)?;
        let service =
            Service::connect(vec![endpoint], Trust::load(&trust.path)?, Caller::default()).await?;
        if self.chat {
            console::note(format_args!("attested {url}"));
            let model = choose_model(&service, self.model.as_deref())?;
            return super::chat::talk(&service, &model, &self.request.generation, console).await;
        }
        console::note(format_args!("attested {url}; sending the input over TLS"));
        self.request.send(&service, self.model.as_deref(), console).await
    }
}

/// Anyone can forge simulated evidence and the service is public, so other users are kept out here.
async fn listen_privately(address: &str) -> Result<(Listener, String), Error> {
    let (listener, url) = runtime::listen("https", address).await?;
    Ok((listener.only_own_user().map_err(runtime::system("tell which user connects"))?, url))
}

fn simulated() -> Result<Prover, Error> {
    Ok(Prover::new(Arc::new(Simulated::new(None)), AttestationContext::default(), None)?)
}

/// Opens the store and makes it private, even if it existed: anyone who can read a simulated store
/// can get the models' keys.
fn private_store(path: &Path) -> Result<Box<dyn Storage>, Error> {
    let storage = storage::folder(path)?;
    let closed = fs::set_permissions(path, fs::Permissions::from_mode(0o700));
    closed.map_err(VaultError::io("protect", path))?;
    Ok(storage)
}

/// Locks the folder, since a second `dev` in it would take over the first one's service and trust
/// file.
fn lock(folder: &Path) -> Result<fs::File, Error> {
    let path = folder.join("dev.lock");
    let file = fs::File::create(&path).map_err(VaultError::io("create", &path))?;
    match file.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            Err(Error::input(format!("{} is in use; choose another --dir", folder.display())))
        }
        _ => Ok(file),
    }
}

/// Returns the folder to work in and, if it is temporary, the guard that removes it.
fn folder(named: Option<&Path>) -> Result<(PathBuf, Option<tempfile::TempDir>), Error> {
    let Some(named) = named else {
        let made = tempfile::TempDir::with_prefix("cloister-dev-");
        let made = made.map_err(VaultError::io("create a folder in", &std::env::temp_dir()))?;
        return Ok((made.path().to_owned(), Some(made)));
    };
    let trust = named.join("trust.toml");
    if fs::read(&trust).is_ok_and(|text| !text.starts_with(format!("# {HEADING}").as_bytes())) {
        let trust = trust.display();
        return Err(Error::input(format!(
            "{trust} is not from `cloister dev`; choose another --dir"
        )));
    }
    let made = fs::create_dir_all(named).and_then(|()| named.canonicalize());
    Ok((made.map_err(VaultError::io("create", named))?, None))
}

fn seal_all(
    models: &[PathBuf],
    import: &ImportOptions,
    folder: &Path,
) -> Result<Vec<PathBuf>, Error> {
    let folder = folder.join("models");
    fs::create_dir_all(&folder).map_err(VaultError::io("create", &folder))?;
    let seal = |model: &PathBuf| {
        if cloister_vault::is_sealed(model)? {
            if !import.is_empty() {
                console::warn(format_args!(
                    "{} is sealed already, and stays as it is",
                    model.display()
                ));
            }
            return Ok(model.clone());
        }
        let name = local::model_name(model);
        let to = SealOptions {
            output: Some(folder.join(format!("{name}.sealed"))),
            ..SealOptions::default()
        };
        let sealed = super::seal::with_progress(import, model, &to)?;
        console::note(format_args!("sealed {name}: {} of weights", sealed.weights));
        Ok(sealed.path)
    };
    models.iter().map(seal).collect()
}
