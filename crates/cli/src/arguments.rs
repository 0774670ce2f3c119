//! Options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use cloister_client::{Caller, Service, Trust};
use cloister_engine::{Runner, isa_from_env, keep_heap_small, usable_threads};
use cloister_graph::Bytes;
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_owner::local::{ImportOptions, Pooling, PoolingOptions};
use cloister_owner::services::{DEFAULT_WAIT, OwnerClient, ServiceSettings};
use cloister_protocol::OwnerKey;
use cloister_protocol::job::policy::JobPath;
use cloister_serve::Capacity;

use crate::console;

#[derive(Args)]
pub struct BudgetArgs {
    /// The memory budget for weights, activations, scratch space and inputs, such as 32MiB
    #[arg(long, value_name = "SIZE", default_value_t = Bytes::DEFAULT_BUDGET)]
    pub memory: Bytes,
    /// The most threads to compute and decrypt on. The results are the same for any number
    #[arg(long, value_name = "N", default_value = "1", value_parser = count)]
    threads: NonZeroUsize,
}

#[derive(Args)]
pub struct ImportArgs {
    /// A Darknet model's weights [default: the cfg's path, ending in .weights], or which of
    /// a folder's ONNX files to take
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// The maximum length of a dynamic dimension, such as batch=8
    #[arg(long = "dim", value_name = "NAME=MAX", value_parser = bound)]
    bounds: Vec<(String, usize)>,
    /// The class names: a file with one on each line, a JSON list, or Hugging Face's config.json
    #[arg(long, value_name = "FILE")]
    labels: Option<PathBuf>,
    /// How to prepare a photo: a preset (imagenet, inception, caffe, clip, unit, raw, yolo), Hugging
    /// Face's preprocessor_config.json or timm's config.json
    #[arg(long, value_name = "PRESET|FILE")]
    pub preprocess: Option<PathBuf>,
    /// For a model that takes a matrix of features: a CSV file whose header names them, in order
    #[arg(long, value_name = "FILE")]
    columns: Option<PathBuf>,
    /// The format of a detector's outputs, if its file does not show it: yolov5, yolov8, yolo-nms,
    /// torchvision:BOXES,SCORES,CLASSES or tensorflow:BOXES,CLASSES,SCORES,COUNT
    #[arg(long, value_name = "FORMAT[:OUTPUTS]")]
    boxes: Option<cloister_graph::Detector>,
    /// Quantize a language model's weights: q8_0, q4_0 or q4_k
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<cloister_formats::Quantize>,
    /// The most tokens in a language model's prompt and answer together [default: the model's own]
    #[arg(long, value_name = "N", value_parser = count)]
    context: Option<NonZeroUsize>,
    /// Show a host the length of a prompt or an answer only to a multiple of this [default: 16]
    #[arg(long, value_name = "N", value_parser = count)]
    pad_tokens: Option<NonZeroUsize>,
    /// How an embedding model without a modules.json pools its tokens: mean, cls, lasttoken, max,
    /// weightedmean or mean_sqrt_len_tokens
    #[arg(long, value_name = "MODE")]
    pooling: Option<Pooling>,
    /// Scale that model's embeddings to the length one
    #[arg(long, requires = "pooling")]
    normalize: bool,
}

#[derive(Args)]
pub struct LayoutArgs {
    /// The table's first row names its columns, even if the names are numbers
    #[arg(long, conflicts_with = "no_header")]
    header: bool,
    /// The table's first row is an example, not a header
    #[arg(long)]
    no_header: bool,
    /// Leave out this line of the table, counting from 1
    #[arg(long, value_name = "LINE", value_delimiter = ',', value_parser = clap::value_parser!(u64).range(1..))]
    skip_line: Vec<u64>,
    /// The table's decimal separator: point or comma. The other one may separate thousands
    #[arg(long, value_name = "MARK")]
    decimal: Option<cloister_media::table::DecimalMark>,
}

impl LayoutArgs {
    pub fn layout(&self) -> cloister_media::table::Layout {
        let header = (self.header || self.no_header).then_some(self.header);
        cloister_media::table::Layout {
            header,
            skip_lines: self.skip_line.clone(),
            decimal: self.decimal,
        }
    }
}

#[derive(Args)]
pub struct KeyArgs {
    /// The key file [default: the sealed file's path, ending in .key]
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,
}

#[derive(Args)]
pub struct TrustArgs {
    /// The trust file
    #[arg(long, global = true, value_name = "FILE", default_value = "trust.toml")]
    pub trust: PathBuf,
    /// The owner's identity [default: owner.identity beside the trust file]
    #[arg(long, global = true, value_name = "FILE")]
    pub identity: Option<PathBuf>,
}

#[derive(Args)]
pub struct IdentityArgs {
    /// Your identity, from `cloister job identity` or `cloister init`
    #[arg(long, value_name = "FILE", default_value = "owner.identity")]
    pub identity: PathBuf,
}

#[derive(Args)]
pub struct ClientArgs {
    /// The server, as https://host:port. Separate several with commas, and the next is tried when
    /// one fails
    #[arg(value_name = "URL", required = true, num_args = 1, value_delimiter = ',', action = clap::ArgAction::Set)]
    pub urls: Vec<Endpoint>,
    #[command(flatten)]
    pub trust_args: TrustArgs,
    /// Accept only this one of the trust file's services
    #[arg(long, value_name = "NAME")]
    pub service: Option<String>,
    /// An invited client's token [default: client.token beside the trust file]
    #[arg(long, value_name = "FILE")]
    credential: Option<PathBuf>,
}

/// A service's settings. Each keeps its value until it is set again.
#[derive(Args)]
pub struct ServiceArgs {
    /// A host name or address to put in the servers' certificates, for stock clients to check. The
    /// names given replace the earlier ones, and `none` leaves only loopback
    #[arg(long = "name", value_name = "HOST")]
    hosts: Vec<String>,
    /// How long a server's certificate is valid. A server that is cut off from the key service
    /// keeps serving for at most this long [default: unchanged, or 1day for a new service]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    certificate_age: Option<Duration>,
    /// The public key of a second owner, who can do everything except change this setting; or
    /// `none`
    #[arg(long, value_name = "KEY", value_parser = backup)]
    backup_owner: Option<Backup>,
    /// Have servers record each call before they answer. They need `serve --audit`
    #[arg(long, conflicts_with = "no_audit")]
    audit: bool,
    /// Turn the audit log off
    #[arg(long)]
    no_audit: bool,
}

#[derive(Args)]
pub struct WaitArgs {
    /// How long to wait for running servers that lack a new file or an audit log, before giving up
    /// with nothing changed [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration, conflicts_with = "no_wait")]
    wait: Option<Duration>,
    /// Make the change at once, even if servers then stop answering
    #[arg(long)]
    no_wait: bool,
}

impl WaitArgs {
    pub fn limit(&self) -> Option<Duration> {
        (!self.no_wait).then(|| self.wait.unwrap_or(DEFAULT_WAIT))
    }
}

#[derive(Clone, Copy)]
struct Backup(Option<OwnerKey>);

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    let read = humantime::parse_duration(text).ok();
    let read = read.filter(|time| (1..=1 << 32).contains(&time.as_secs()));
    read.ok_or("write a second or more with its unit, such as 30s, 15min, 6h or 7days")
}

fn backup(text: &str) -> Result<Backup, String> {
    Ok(Backup(Some(text).filter(|text| *text != "none").map(str::parse).transpose()?))
}

/// Parses `PATH=FILE`: a path in a job, and the local file that goes there.
pub fn path_and_file(text: &str) -> Result<(JobPath, PathBuf), String> {
    let (place, file) = text
        .split_once('=')
        .ok_or("write the path in the job and then your file, as in /in/data.csv=data.csv")?;
    Ok((place.parse()?, file.into()))
}

pub fn count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "write a whole number, from 1 up")
}

fn bound(text: &str) -> Result<(String, usize), String> {
    let parts =
        text.rsplit_once('=').and_then(|(name, most)| Some((name.into(), most.parse().ok()?)));
    parts
        .filter(|(_, most)| *most > 0)
        .ok_or_else(|| "write a name and a length, as in batch=8".into())
}

impl BudgetArgs {
    pub fn runner(&self) -> Result<Runner, Error> {
        keep_heap_small();
        Ok(Runner::with_threads(self.memory, isa_from_env().map_err(Error::input)?, self.threads()))
    }

    pub fn capacity(&self) -> Result<Capacity, Error> {
        keep_heap_small();
        let isa = isa_from_env().map_err(Error::input)?;
        Ok(Capacity {
            budget: self.memory,
            threads: self.threads(),
            queue: Capacity::DEFAULT_QUEUE,
            isa,
            memory: None,
        })
    }

    pub fn threads(&self) -> usize {
        usable_threads(self.threads.get())
    }
}

impl From<ImportArgs> for ImportOptions {
    fn from(args: ImportArgs) -> Self {
        let ImportArgs { weights, bounds, labels, columns, preprocess, boxes, quantize, .. } = args;
        let [context, pad_tokens] =
            [args.context, args.pad_tokens].map(|count| count.map(NonZeroUsize::get));
        let pooling = PoolingOptions { mode: args.pooling, normalizes: args.normalize };
        Self {
            weights,
            labels,
            columns,
            preprocess,
            boxes,
            bounds,
            quantize,
            context,
            pad_tokens,
            pooling,
        }
    }
}

impl TrustArgs {
    pub fn owner_client(&self) -> Result<OwnerClient, Error> {
        let mut owner_client =
            OwnerClient::new(Trust::load(&self.trust)?, self.identity.as_deref())?;
        owner_client.warn = Box::new(console::warn);
        owner_client.progress = Box::new(console::note);
        console::warn_if_simulated(owner_client.trust.policy.simulated);
        Ok(owner_client)
    }
}

impl ServiceArgs {
    pub fn settings(self, public: Option<bool>) -> ServiceSettings {
        let Self { hosts, certificate_age, backup_owner, audit, no_audit } = self;
        let hosts = (!hosts.is_empty())
            .then(|| hosts.into_iter().filter(|host| !host.eq_ignore_ascii_case("none")).collect());
        ServiceSettings {
            public,
            hosts,
            certificate_age,
            backup_owner: backup_owner.map(|backup| backup.0),
            audit: (audit || no_audit).then_some(audit),
        }
    }
}

impl ClientArgs {
    pub fn caller(&self) -> Caller<'_> {
        let (identity, token) = (self.trust_args.identity.as_deref(), self.credential.as_deref());
        Caller { identity, token, only: self.service.as_deref() }
    }

    pub async fn connect(&self, trust: Trust) -> Result<Service, Error> {
        let service = Service::connect(self.urls.clone(), trust, self.caller()).await?;
        console::warn_if_simulated(service.verdict().is_simulated());
        Ok(service)
    }

    /// Connects for a command that shows no verdict, and so warns if that may be out of date.
    pub async fn connect_to_call(&self, trust: Trust) -> Result<Service, Error> {
        let service = self.connect(trust).await?;
        if let Some(outage) = &service.verdict().outage {
            console::warn(format_args!("using the key service's last answer: {outage}"));
        }
        Ok(service)
    }
}
