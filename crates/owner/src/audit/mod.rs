//! Verifying and reading the audit logs in a folder.

mod coverage;
mod files;
mod known;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use cloister_attest::{ImageRole, Policy, Roots, Time};
use cloister_client::{ErrorKind, Lookup, SeenDeployment};
use cloister_protocol::audit::{Entry, Event, Outcome, Segment, stem};
use cloister_protocol::reports::{ListLogs, LogRegistry, ServerId};
use cloister_protocol::{CallerId, Deployment, Error as KeysError, ServiceId};

use self::coverage::{Coverage, ServerLog};
use self::files::SegmentFile;
use self::known::KnownLogs;
use crate::Error;
use crate::services::OwnerClient;

/// What the key service knows of the logs of this owner's services.
pub type Registries = BTreeMap<ServiceId, LogRegistry>;

/// Which logs to read.
pub struct AuditOptions<'a> {
    /// The only service to read. By default, all of the owner's that have files in the folder.
    pub service: Option<ServiceId>,
    /// Files that end before this time may have been deleted.
    pub since: Option<Time>,
    /// From [`OwnerClient::log_registries`]. Without them, a missing end goes unnoticed.
    pub registries: &'a Registries,
}

/// A record of a call, or of calls that were skipped.
pub struct AuditRecord {
    /// The service that was called.
    pub service: ServiceId,
    /// The server that has written it.
    pub server: ServerId,
    /// Its number in that server's log.
    pub number: u64,
    /// What it says. A refused caller is named if any deployment in the logs had their credential.
    pub entry: Entry,
}

/// The result of an audit.
#[derive(Default)]
pub struct Audit {
    /// The records that are intact, the oldest first.
    pub records: Vec<AuditRecord>,
    /// What is edited or missing.
    pub problems: Vec<String>,
    /// What could not be checked.
    pub notes: Vec<String>,
    /// How many servers' logs were read.
    pub servers: usize,
}

/// An audit in progress.
struct Reader<'a> {
    client: &'a OwnerClient,
    only: Option<ServiceId>,
    audit: Audit,
    logs: BTreeMap<ServiceId, BTreeMap<ServerId, ServerLog>>,
    /// Each client that any deployment has had, by service and the start of its credential.
    clients: HashMap<(String, [u8; 8]), String>,
    /// The services of which this identity is or was an owner.
    owned: BTreeSet<ServiceId>,
    unreadable: usize,
}

impl OwnerClient {
    /// Asks the key service about the audit logs of `only`, or of all services in the trust file.
    /// Call it before the files are read, so that they are no older than its answer.
    pub async fn log_registries(&self, only: Option<&ServiceId>) -> Result<Registries, Error> {
        let mut registries = Registries::new();
        for id in only.map_or(&self.trust.services[..], std::slice::from_ref) {
            let mut lookup = Lookup::following_moves(&self.trust, id, self.trust.seen(id)?).await?;
            lookup.require_fresh()?;
            if let Some(found) = lookup.found.take_if(|found| self.owns(&found.deployment)) {
                let _ = self.trust.remember(&SeenDeployment::new(found, &lookup.keys));
                let registry = lookup.keys.send_command(&self.owner, &ListLogs(id.clone())).await?;
                registries.insert(id.clone(), registry);
            } else if only.is_some() {
                lookup.deployment().ok_or_else(|| KeysError::UnknownService(id.clone()))?;
                return Err(not_owned(id));
            }
        }
        Ok(registries)
    }

    /// Reads the logs in `folder`. `keep` chooses the records to return; all are verified.
    pub fn audit(
        &self,
        folder: &Path,
        AuditOptions { service: only, since, registries }: AuditOptions,
        keep: impl Fn(&Entry) -> bool,
    ) -> Result<Audit, Error> {
        let (audit, logs, clients, owned) = Default::default();
        let mut reader = Reader { client: self, only, audit, logs, clients, owned, unreadable: 0 };
        for file in files::list(folder)? {
            reader.read(&file, &keep)?;
        }
        let Reader { mut audit, mut logs, clients, owned, unreadable, .. } = reader;
        let foreign = Vec::from_iter(logs.extract_if(.., |service, _| !owned.contains(service)));
        if let Some((service, _)) = foreign.first().filter(|_| logs.is_empty()) {
            return Err(not_owned(service));
        }
        if unreadable > 0 {
            audit.notes.push(format!(
                "{unreadable} records are from a time when this identity was no owner, so it cannot \
                 read them"
            ));
        }
        let has_any = !logs.is_empty();
        for service in registries.keys() {
            logs.entry(service.clone()).or_default();
        }
        for (service, logs) in &logs {
            let before = audit.problems.len();
            self.check_coverage(
                Coverage { service, since, audit: &mut audit },
                logs,
                registries.get(service),
            )?;
            if logs.is_empty() && has_any && audit.problems.len() > before {
                audit.problems.truncate(before);
                audit.problems.push(format!(
                    "all logs of {} are missing; if they are kept elsewhere, audit one service at \
                     a time with --service",
                    service.name()
                ));
            }
            audit.servers += logs.len();
        }
        for AuditRecord { service, entry, .. } in &mut audit.records {
            if let Event::Call(call) = &mut entry.event
                && call.outcome == Outcome::Unauthorized
                && let Some(name) =
                    call.credential.and_then(|it| clients.get(&(service.to_string(), *it)))
            {
                call.caller = CallerId::Client(name.clone());
            }
        }
        audit.records.sort_by_key(|record| (record.entry.time, record.server, record.number));
        Ok(audit)
    }

    /// Checks one service against its registry and against earlier audits, and notes it for later ones.
    fn check_coverage(
        &self,
        mut coverage: Coverage,
        logs: &BTreeMap<ServerId, ServerLog>,
        registry: Option<&LogRegistry>,
    ) -> Result<(), Error> {
        let Some(registry) = registry else {
            coverage.check(logs, &BTreeMap::new(), None);
            return Ok(());
        };
        let mut known = KnownLogs::load(self.history_folder(coverage.service))?;
        known.add(&registry.logs);
        coverage.check(logs, &known.logs, Some(registry));
        // The length of a damaged log may count bytes that no server wrote.
        for (server, log) in logs.iter().filter(|_| coverage.audit.problems.is_empty()) {
            known.logs.entry(*server).and_modify(|it| it.position = it.position.max(log.end()));
        }
        if !known.logs.is_empty()
            && let Err(error) = known.save()
        {
            (self.warn)(format!("the next audit cannot compare with this one: {error}"));
        }
        Ok(())
    }
}

impl Reader<'_> {
    fn read(&mut self, file: &SegmentFile, keep: &impl Fn(&Entry) -> bool) -> Result<(), Error> {
        let bytes = file.read()?;
        let opened = Segment::open(&bytes).and_then(|segment| {
            let deployment = self.verify(&segment, file)?;
            Ok((segment, deployment))
        });
        let (segment, deployment) = match opened {
            Ok((segment, Some(deployment))) => (segment, deployment),
            Ok((_, None)) => return Ok(()),
            Err(error) => {
                self.audit.problems.push(format!("{}: {error}", file.name()));
                return Ok(());
            }
        };
        let (service, header) = (deployment.service.clone(), &segment.header);
        let later = self.client.trust.seen(&service)?.map(|seen| seen.service.deployment);
        if later.iter().chain([&deployment]).any(|it| self.client.owns(it)) {
            self.owned.insert(service.clone());
        }
        if later.is_some_and(|later| deployment.is_overruled_by(&later)) {
            let problem = "its deployment is signed by a backup owner who had been dismissed";
            self.audit.problems.push(format!("{}: {problem}", file.name()));
            return Ok(());
        }
        for client in deployment.clients {
            let start =
                *client.credential.fingerprint().bytes().first_chunk().expect("it is longer");
            self.clients.insert((service.to_string(), start), client.name);
        }

        let server = header.signer.id();
        let log = self.logs.entry(service.clone()).or_default().entry(server).or_default();
        let (mut next, mut damage) = (header.first_record, None);
        let mut is_after_damage = false;
        for (position, record) in (1..).zip(segment.records(&self.client.owner)) {
            let Some(record) = record else {
                damage.get_or_insert((position, "is edited or cut"));
                (next, is_after_damage) = (next + 1, true);
                continue;
            };
            if record.number != next || !(record.is_linked || is_after_damage) {
                damage.get_or_insert((position, "is out of order, or follows a gap"));
            }
            // A record that is repeated or moved back must not count twice.
            if log.mark(record.number, header.first_record) {
                match record.entry {
                    None => self.unreadable += 1,
                    Some(Entry { event: Event::Registered(number), .. }) => {
                        log.numbers.push(number)
                    }
                    Some(Entry { event: Event::Stopped, .. }) => log.is_closed = true,
                    Some(entry) if keep(&entry) => self.audit.records.push(AuditRecord {
                        service: service.clone(),
                        server,
                        number: record.number,
                        entry,
                    }),
                    Some(_) => {}
                }
            }
            (next, is_after_damage) = (record.number + 1, false);
        }
        log.add_segment(header, next);
        let describe = |(position, what)| format!("{}: its record {position} {what}", file.name());
        self.audit.problems.extend(damage.map(describe));
        Ok(())
    }

    /// Returns the segment's deployment, unless that is of a service that is not being audited.
    fn verify(
        &self,
        Segment { header, .. }: &Segment,
        file: &SegmentFile,
    ) -> Result<Option<Deployment>, KeysError> {
        let trust = &self.client.trust;
        let (deployment, deployed_by) = header.signer.deployment.open_with_signer()?;
        let wanted = self.only.as_ref().map_or(&trust.services[..], std::slice::from_ref);
        if !wanted.contains(&deployment.service) {
            return Ok(None);
        } else if file.stem != stem(header.signer.id(), header.segment) {
            return Err(KeysError::Untrusted("it has another file's content".into()));
        }
        // An owner's signature says which code was allowed then, whatever the trust file lists now.
        // But a former backup owner could sign any code, and date it back.
        let later = trust.seen(&deployment.service).ok().flatten().map(|it| it.service.deployment);
        let is_former = later.is_some_and(|later| {
            later.version > deployment.version && later.owners().all(|it| it != deployed_by)
        });
        let allowed = match trust.policy_for(ImageRole::Serve) {
            trusted if is_former => trusted,
            Policy { simulated, debug, .. } => Policy { simulated, debug, ..deployment.servers },
        };
        let verified = header.signer.verify(Some(&allowed), &Roots::default())?;
        Ok(Some(verified.deployment))
    }
}

fn not_owned(service: &ServiceId) -> Error {
    let problem = format!("only an owner of {service} can read its audit log; use their identity");
    Error::new(ErrorKind::Attestation, problem)
}
