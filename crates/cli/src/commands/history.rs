//! How a service's history is shown.

use cloister_owner::Error;
use cloister_owner::services::Version;
use cloister_protocol::{Callers, Deployment, End};
use cloister_vault::Digest;
use serde_json::json;

use super::services::describe;
use crate::console::Console;

pub fn show(versions: &[Version], console: Console) -> Result<(), Error> {
    let (mut entries, mut text, mut before) = (Vec::new(), String::new(), None::<&Deployment>);
    for Version { deployment, signer, time } in versions {
        let role = if *signer == deployment.service.owner() { "owner" } else { "backup owner" };
        let (changes, time) = (changes(before, deployment), time.map(|time| time.to_string()));
        text += &format!(
            "version {}  {}  by {role} {}\n",
            deployment.version,
            time.as_deref().unwrap_or("undated"),
            &signer.to_string()[..16]
        );
        text.extend(changes.iter().map(|change| format!("  {change}\n")));
        let mut entry = describe(deployment);
        (entry["time"], entry["changes"]) = (json!(time), json!(changes));
        (entry["signed_by"], entry["role"]) = (json!(signer.to_string()), json!(role));
        entries.push(entry);
        before = Some(deployment);
    }
    let service = before.map(|last| &last.service);
    console.result(&json!({"service": service, "versions": entries}), || text)
}

/// What `after` has changed, in words.
fn changes(before: Option<&Deployment>, after: &Deployment) -> Vec<String> {
    match &after.end {
        Some(End::Deleted) => return vec!["deleted the service".into()],
        Some(End::Moved(to)) => return vec![format!("moved the service to {to}")],
        None => {}
    }
    let new = Deployment::new(after.service.clone(), &Default::default());
    let (is_first, old) = (before.is_none(), before.unwrap_or(&new));
    let mut lines = Vec::new();
    if old.version + 1 < after.version || (is_first && after.version > 1) {
        lines.push("follows versions that are not known here".into());
    }
    let mut compare = |[added, removed]: [&str; 2], list: fn(&Deployment) -> Vec<String>| {
        let (old, new) = (list(old), list(after));
        lines.extend(old.iter().filter(|it| !new.contains(it)).map(|it| format!("{removed} {it}")));
        lines.extend(new.iter().filter(|it| !old.contains(it)).map(|it| format!("{added} {it}")));
    };
    compare(["deployed", "withdrew"], |it| {
        let file = |digest| Digest(digest).to_string()[..16].to_owned();
        it.models
            .iter()
            .map(|m| format!("{}@{} (file {})", m.name, m.version, file(m.digest)))
            .collect()
    });
    compare(["invited", "revoked"], |it| it.clients.iter().map(|it| it.name.clone()).collect());
    compare(["allowed the code", "dropped the code"], |it| {
        it.servers.measurements.iter().map(ToString::to_string).collect()
    });
    compare(["added the host name", "removed the host name"], |it| it.names.clone());
    compare(["appointed the backup owner", "dismissed the backup owner"], |it| {
        it.backup_owner().iter().map(ToString::to_string).collect()
    });
    compare(["turned on", "turned off"], |it| {
        let all = [(it.callers == Callers::Anyone, "public access"), (it.audit, "the audit log")];
        all.into_iter().filter(|(is_on, _)| *is_on).map(|(_, name)| name.into()).collect()
    });
    let rules = |it: &Deployment| cloister_attest::Policy {
        measurements: Vec::new(),
        ..it.servers.clone()
    };
    let others = [
        (old.certificate_age != after.certificate_age, "changed the certificates' lifetime"),
        (old.token_salts != after.token_salts, "replaced an owner's token"),
        (!is_first && rules(old) != rules(after), "changed the rules for machines"),
        (!is_first && old.key_services != after.key_services, "changed the rules for key services"),
        (old.job != after.job, "certified a job's policy"),
    ];
    lines.extend(others.into_iter().filter(|(is_so, _)| *is_so).map(|(_, line)| line.into()));
    lines.extend(lines.is_empty().then(|| "deployed the same again".into()));
    lines
}
