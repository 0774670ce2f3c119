use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use cloister_attest::Measurement;
use cloister_client::TOKEN_FILE;
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_owner::services::{Invitation, OwnerClient, Successor};
use cloister_protocol::{
    Callers, Credential, Deployment, End, InvitedClient, KeyServiceId, ServiceDescription,
    ServiceId,
};
use cloister_vault::Digest;
use serde_json::{Value, json};

use crate::arguments::{ServiceArgs, TrustArgs, WaitArgs};
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    trust_args: TrustArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List your services, and those that the trust file pins
    List,
    /// Show a service's models, clients and settings
    Show {
        /// The service's name or full ID
        service: String,
    },
    /// Let a client call a service, and write a trust file and a token for them. Running servers
    /// accept the token after about a second
    Invite {
        /// The service's name or full ID
        service: String,
        /// A name for the client, by which you can revoke them. The host can read it
        client: String,
        /// The folder to give to the client [default: one with the client's name]
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
        /// Admit the holder of this TLS client certificate, instead of creating a token
        #[arg(long, value_name = "FILE.pem")]
        certificate: Option<PathBuf>,
    },
    /// Stop a client from calling a service
    Revoke {
        /// The service's name or full ID
        service: String,
        /// The name under which the client was invited
        client: String,
    },
    /// Change a service's settings, and keep its models
    Set {
        /// The service's name or full ID
        service: String,
        /// Let anyone call it
        #[arg(long, conflicts_with = "private")]
        public: bool,
        /// Let only its owners and invited clients call it
        #[arg(long)]
        private: bool,
        #[command(flatten)]
        service_args: ServiceArgs,
        #[command(flatten)]
        wait_args: WaitArgs,
    },
    /// List every change to a service, and who signed it
    History {
        /// The service's name or full ID
        service: String,
    },
    /// Return to earlier models, as a new version. Clients, code and settings stay as they are
    Rollback {
        /// The service's name or full ID
        service: String,
        /// The version whose models to return to [default: the last one that had other models]
        #[arg(long, value_name = "VERSION")]
        to: Option<u64>,
        #[command(flatten)]
        wait_args: WaitArgs,
    },
    /// Replace a service's certificate authority (CA) and your own token. Stock clients then need
    /// the new certificate from `verify --export`
    Rotate {
        /// The service's name or full ID
        service: String,
    },
    /// Delete a service's keys. Its servers stop answering
    Delete {
        /// The service's name or full ID
        service: String,
    },
    /// Approve another key service, and move all your services to it
    Migrate {
        /// The new key service, as https://host:port
        #[arg(long, value_name = "URL")]
        to: Endpoint,
        /// The new key service's code, if the trust file does not list it. Take the measurement
        /// from a release or your own build
        #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
        measurements: Vec<Measurement>,
        /// The new key service's identity, to check and to pin
        #[arg(long, value_name = "ID")]
        key_service: Option<KeyServiceId>,
        /// Also move this service, of which you are the backup owner
        #[arg(long, value_name = "ID")]
        also: Vec<ServiceId>,
    },
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let mut owner_client = self.trust_args.owner_client()?;
        if let Action::Set { wait_args, .. } | Action::Rollback { wait_args, .. } = &self.action {
            owner_client.wait = wait_args.limit();
        }
        runtime::block_on(self.action.run(&owner_client, console))
    }
}

impl Action {
    async fn run(self, owner_client: &OwnerClient, console: Console) -> Result<(), Error> {
        let id = |text: &str| owner_client.service(text);
        let changed = |ServiceDescription { deployment, .. }, what: &str| {
            let (name, version) = (deployment.service.name(), deployment.version);
            console.result(&describe(&deployment), || {
                format!("{name} is at version {version}: {what}")
            })
        };
        match self {
            Self::List => print_list(&owner_client.list().await?, console),
            Self::Show { service } => {
                let deployment = owner_client.show(&id(&service)?).await?.deployment;
                console.result(&describe(&deployment), || text(&deployment))
            }
            Self::Invite { service, client, output, certificate } => {
                let (folder, certificate) =
                    (&output.unwrap_or_else(|| client.clone().into()), certificate.as_deref());
                let invited = owner_client
                    .invite(&id(&service)?, Invitation { client: &client, folder, certificate })
                    .await?;
                let path = |name| folder.join(name).to_string_lossy().into_owned();
                let mut json = describe(&invited.deployment);
                json["trust"] = json!(path("trust.toml"));
                json["credential"] = json!(certificate.is_none().then(|| path(TOKEN_FILE)));
                let secret = if certificate.is_none() {
                    ", in private, since the token is a secret"
                } else {
                    ""
                };
                console::note(format_args!(
                    "invited {client}. Running servers may answer 401 for about a second, until they \
                     learn of it. Give the client this folder{secret}:"
                ));
                console.result(&json, || folder.display().to_string())
            }
            Self::Revoke { service, client } => {
                let revoked = owner_client.revoke(&id(&service)?, &client).await?;
                if revoked.deployment.callers == Callers::Anyone {
                    console::warn("the service is public, so anyone may still call it");
                }
                changed(revoked, &format!("{client} is revoked"))
            }
            Self::Set { service, public, private, service_args, .. } => {
                let settings = service_args.settings((public || private).then_some(public));
                let deployment = owner_client.set(&id(&service)?, &settings).await?.deployment;
                console.result(&describe(&deployment), || text(&deployment))
            }
            Self::History { service } => {
                super::history::show(&owner_client.history(&id(&service)?).await?, console)
            }
            Self::Rollback { service, to, .. } => {
                let (deployed, from) = owner_client.rollback(&id(&service)?, to).await?;
                changed(deployed, &format!("it has the models of version {from}"))
            }
            Self::Rotate { service } => changed(
                owner_client.rotate(&id(&service)?).await?,
                "it has a new certificate authority, and you have a new token",
            ),
            Self::Delete { service } => {
                changed(owner_client.delete(&id(&service)?).await?, "it is deleted")
            }
            Self::Migrate { to, measurements, key_service, also } => {
                let moved = owner_client
                    .migrate(Successor {
                        keys: to.clone(),
                        measurements,
                        identity: key_service,
                        also,
                    })
                    .await?;
                console::note(format_args!(
                    "the trust file now names {to}. Give clients its `keys`, `key_service` and `measurements`, and \
                     stock clients the certificate from `verify --export`. Moved:"
                ));
                print_list(&moved, console)
            }
        }
    }
}

pub(super) fn describe(deployment: &Deployment) -> Value {
    let models = deployment.models.iter().map(|model| {
        json!({"name": model.name, "version": model.version, "digest": Digest(model.digest).to_string()})
    });
    let clients = deployment
        .clients
        .iter()
        .map(|client| json!({"name": client.name, "credential": kind(client)}));
    json!({
        "job": deployment.job.map(hex::encode),
        "service": deployment.service,
        "version": deployment.version,
        "public": deployment.callers == Callers::Anyone,
        "measurements": deployment.servers.measurements,
        "models": Vec::from_iter(models),
        "clients": Vec::from_iter(clients),
        "names": deployment.names,
        "certificate_age": deployment.certificate_age,
        "backup_owner": deployment.backup_owner().map(|key| key.to_string()),
        "audit": deployment.audit,
        "deleted": deployment.end == Some(End::Deleted),
    })
}

pub(super) fn audience(deployment: &Deployment) -> String {
    match (&deployment.callers, deployment.clients.len()) {
        (Callers::Anyone, _) => "open to anyone".into(),
        (_, 0) => "private to its owner".into(),
        (_, count) => format!("private to its owner and {count} invited"),
    }
}

pub(super) fn text(deployment: &Deployment) -> String {
    let Deployment { service, version, models, servers, names, clients, certificate_age, .. } =
        deployment;
    let mut lines = vec![
        ("service", service.to_string()),
        ("version", version.to_string()),
        ("callers", audience(deployment)),
    ];
    lines.extend(models.iter().map(|m| {
        ("model", format!("{}, version {}, digest {}", m.name, m.version, Digest(m.digest)))
    }));
    lines.extend(
        servers.measurements.iter().map(|measurement| ("may run", measurement.to_string())),
    );
    lines.extend(
        clients.iter().map(|client| ("client", format!("{}, by {}", client.name, kind(client)))),
    );
    lines.extend(deployment.job.map(|policy| ("certifies the policy", hex::encode(policy))));
    lines.extend(names.iter().map(|name| ("host name", name.clone())));
    lines.push((
        "certificate age",
        humantime::format_duration(Duration::from_secs(*certificate_age)).to_string(),
    ));
    lines.push(("audit log", if deployment.audit { "on" } else { "off" }.into()));
    lines.extend(deployment.backup_owner().map(|key| ("backup owner", key.to_string())));
    lines.iter().map(|(name, value)| format!("{name:17}{value}\n")).collect()
}

fn kind(client: &InvitedClient) -> &'static str {
    match client.credential {
        Credential::Token(_) => "token",
        Credential::Certificate(_) => "certificate",
    }
}

fn print_list(services: &[ServiceDescription], console: Console) -> Result<(), Error> {
    let deployments = services.iter().map(|service| &service.deployment);
    let line = |found: &Deployment| {
        format!("{}  version {}, {}\n", found.service, found.version, audience(found))
    };
    console.result(&json!({"services": Vec::from_iter(deployments.clone().map(describe))}), || {
        match services {
            [] => "no services".into(),
            _ => deployments.map(line).collect(),
        }
    })
}
