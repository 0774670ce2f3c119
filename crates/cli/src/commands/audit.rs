use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use clap::ValueEnum;
use clap::builder::PossibleValuesParser;
use cloister_attest::Time;
use cloister_bucket::{Bucket, Location};
use cloister_client::ErrorKind;
use cloister_media::table::write_rows;
use cloister_owner::Error;
use cloister_owner::audit::{Audit, AuditOptions, AuditRecord, Registries};
use cloister_protocol::audit::{Entry, Event, Outcome};
use cloister_vault::file::Output;
use cloister_vault::{Access, Error as VaultError};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::arguments::TrustArgs;
use crate::console::{self, Console};
use crate::{bucket, runtime};

const COLUMNS: [&str; 14] = [
    "time",
    "service",
    "caller",
    "role",
    "model",
    "version",
    "outcome",
    "count",
    "identity",
    "deployment",
    "credential",
    "id",
    "server",
    "record",
];
/// The outcome of calls that were only counted.
const SKIPPED: &str = "skipped";
const MAX_SHOWN_PROBLEMS: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The folder or the bucket's URL that the servers were given with --audit
    #[arg(value_name = "DIR|URL")]
    place: PathBuf,
    /// Only this service [default: all of yours that keep a log]
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// Only the calls of this client, or of `owner` or `anonymous`
    #[arg(long, value_name = "NAME")]
    caller: Option<String>,
    /// Only the calls of this model, or of NAME@VERSION
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Only the calls that ended in this way
    #[arg(long, value_parser = PossibleValuesParser::new(Outcome::ALL.map(Outcome::name).into_iter().chain([SKIPPED])))]
    outcome: Option<String>,
    /// Only the calls from this time on, such as 2026-06-01 or 2026-06-01T12:00:00+02:00. Without an
    /// offset it is UTC. Files from before it may then be missing
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Time>,
    /// Only the calls before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Time>,
    /// Write the calls in this format [default: as the output's name ends, or else a table]
    #[arg(long)]
    format: Option<Format>,
    /// Write the calls to this .csv or .jsonl file
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Do not ask the key service. The newest logs and their ends could then be missing unnoticed
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    trust_args: TrustArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Csv,
    Jsonl,
}

#[derive(Serialize)]
struct Report<'a> {
    intact: bool,
    problems: &'a [String],
    notes: &'a [String],
    servers: usize,
    #[serde(serialize_with = "as_rows")]
    records: &'a [AuditRecord],
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        if self.since.zip(self.until).is_some_and(|(since, until)| since >= until) {
            return Err(Error::input("--since must be earlier than --until"));
        }
        let format = self.format(console)?;
        let file = self.output.as_deref().map(|it| Output::AuditRecords.create(it, Access::Owner));
        let (file, mut audit) = (file.transpose()?, self.read()?);
        if self.offline {
            audit
                .notes
                .push("without the key service, the newest logs could be missing unnoticed".into());
        }
        let Audit { records, problems, notes, servers, .. } = &audit;
        let report =
            Report { intact: problems.is_empty(), problems, notes, servers: *servers, records };
        match (file.zip(self.output.as_deref()), format) {
            (Some((mut file, path)), Some(format)) => {
                export(&mut file, format, records).map_err(VaultError::io("write", path))?;
                file.commit()?;
                let text = || format!("{} records in {}", records.len(), path.display());
                console.result(&report, text)?;
            }
            (_, Some(format)) => console::printed(export(io::stdout().lock(), format, records))?,
            (_, None) => console.result(&report, || table(records))?,
        }
        notes.iter().for_each(|note| console::note(format_args!("note: {note}")));
        if records.is_empty() && (self.caller.is_some() || self.model.is_some()) {
            console::note("no call matches; names are compared exactly, with their case");
        }
        if problems.is_empty() {
            console::note(format_args!("verified the logs of {servers} servers"));
            return Ok(());
        }
        let mut lines = Vec::from_iter(problems.iter().take(MAX_SHOWN_PROBLEMS).cloned());
        let more = problems.len() - lines.len();
        lines.extend((more > 0).then(|| format!("and {more} more, which --json lists")));
        let message = format!("the audit log is not whole:\n  {}", lines.join("\n  "));
        Err(Error::new(ErrorKind::Integrity, message))
    }

    fn format(&self, console: Console) -> Result<Option<Format>, Error> {
        let by_name = |path: &Path| {
            let format = Format::from_str(&path.extension()?.to_string_lossy(), true);
            format.ok()
        };
        match (self.format, self.output.as_deref()) {
            (Some(_), None) if console.json => {
                Err(Error::input("give --format or --json, not both"))
            }
            (None, Some(path)) => by_name(path).map(Some).ok_or_else(|| {
                Error::input("let the output end in .csv or .jsonl, or give --format")
            }),
            (format, _) => Ok(format),
        }
    }

    fn read(&self) -> Result<Audit, Error> {
        let client = self.trust_args.owner_client()?;
        let service = self.service.as_deref().map(|name| client.service(name)).transpose()?;
        let (registries, copy) = runtime::block_on(async {
            let registries = match self.offline {
                true => Registries::new(),
                false => client.log_registries(service.as_ref()).await.map_err(
                    |error| match error.kind() {
                        ErrorKind::Network => Error::new(
                            ErrorKind::Network,
                            format!(
                                "{error}. To check the log without the key service, add --offline"
                            ),
                        ),
                        _ => error,
                    },
                )?,
            };
            let Some(location) = Location::of(&self.place)? else { return Ok((registries, None)) };
            let copy = tempfile::tempdir().map_err(runtime::system("make a folder for the log"))?;
            let bucket = Bucket::new(location, bucket::access(), Bucket::TRANSFER_LIMIT)?;
            bucket.download_logs(copy.path()).await?;
            Ok((registries, Some(copy)))
        })?;
        let folder = copy.as_ref().map_or(&*self.place, |copy| copy.path());
        let options = AuditOptions { service, since: self.since, registries: &registries };
        let audit = client.audit(folder, options, |entry| self.selects(entry))?;
        if audit.servers == 0 && audit.problems.is_empty() {
            return Err(Error::input(format!(
                "{} has no audit log of a service that {} names; give the servers' --audit",
                self.place.display(),
                client.trust.path.display()
            )));
        }
        let is_wanted = |record: &AuditRecord| match (&self.caller, &record.entry.event) {
            (Some(name), Event::Call(call)) => call.caller.name() == name,
            (name, _) => name.is_none(),
        };
        Ok(Audit { records: audit.records.into_iter().filter(is_wanted).collect(), ..audit })
    }

    /// All filters but the caller's, since a refused caller's name is known only at the end.
    fn selects(&self, Entry { time, event }: &Entry) -> bool {
        let (time, call) =
            (Time(time / 1000), if let Event::Call(call) = event { Some(call) } else { None });
        let is_model = |wanted: &String| {
            let model = call.and_then(|call| call.model.as_ref().zip(call.version));
            model.is_some_and(|(name, it)| wanted == name || *wanted == format!("{name}@{it}"))
        };
        self.since.is_none_or(|since| since <= time)
            && self.until.is_none_or(|until| time < until)
            && self.model.iter().all(is_model)
            && self.outcome.iter().all(|it| it == call.map_or(SKIPPED, |call| call.outcome.name()))
    }
}

/// A bare number is refused, since 20260601 is also a count of seconds.
fn parse_time(text: &str) -> Result<Time, String> {
    let with_offset = chrono::DateTime::parse_from_rfc3339(text).map(SystemTime::from);
    let in_utc = || text.parse().or_else(|_| format!("{text}:00").parse()).ok();
    let time = with_offset.ok().map(Time::from).or_else(in_utc).filter(|_| text.contains('-'));
    time.ok_or_else(|| "write a time like 2026-06-01 or 2026-06-01T12:00:00Z".into())
}

/// A record's value for each of [`COLUMNS`].
fn row(AuditRecord { service, server, number, entry }: &AuditRecord) -> Map<String, Value> {
    let time = SystemTime::from(Time(entry.time / 1000)) + Duration::from_millis(entry.time % 1000);
    let mut fields = match &entry.event {
        Event::Call(call) => json!({
            "caller": call.caller.name(), "role": call.caller.role(), "model": call.model,
            "version": call.version, "outcome": call.outcome.name(), "count": 1,
            "identity": call.identity.map(|it| hex::encode(*it)), "deployment": call.deployment,
            "credential": call.credential.map(|it| hex::encode(*it)), "id": hex::encode(call.id),
        }),
        Event::Skipped(count) => json!({"outcome": SKIPPED, "count": count}),
        Event::Registered(_) | Event::Stopped => json!({}),
    };
    fields["time"] = humantime::format_rfc3339_millis(time).to_string().into();
    (fields["service"], fields["server"]) = (service.name().into(), server.to_string().into());
    fields["record"] = (*number).into();
    COLUMNS.into_iter().map(|name| (name.into(), fields[name].take())).collect()
}

fn cells(record: &AuditRecord) -> Vec<String> {
    let cell = |value| match value {
        Value::Null => String::new(),
        Value::String(text) => text,
        number => number.to_string(),
    };
    row(record).into_iter().map(|(_, value)| cell(value)).collect()
}

fn as_rows<S: Serializer>(records: &[AuditRecord], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(records.iter().map(row))
}

fn export(out: impl Write, format: Format, records: &[AuditRecord]) -> io::Result<()> {
    let (mut out, header) = (BufWriter::new(out), COLUMNS.map(String::from).into());
    match format {
        Format::Csv => write_rows(&mut out, [header].into_iter().chain(records.iter().map(cells)))?,
        Format::Jsonl => {
            records.iter().try_for_each(|record| writeln!(out, "{}", Value::from(row(record))))?
        }
    }
    out.flush()
}

/// The first columns, aligned.
fn table(records: &[AuditRecord]) -> String {
    let header = COLUMNS.map(String::from).into();
    let shown = |cells: Vec<String>| Vec::from_iter(cells.into_iter().take(8));
    let rows = Vec::from_iter([header].into_iter().chain(records.iter().map(cells)).map(shown));
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0) + 2;
    let widths = Vec::from_iter((0..rows[0].len()).map(width));
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
        String::from_iter(cells).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
