//! Whether a checkpoint belongs to a run. Each is *bound* to its settings and its files' digests.

use serde_json::{Map, Value};

use crate::{Settings, schedule};

/// The entries of a binding that are digests, and what it means if they differ.
const FILES: [(&str, &str); 3] =
    [("model", "another model"), ("data", "other data"), ("validation", "other validation data")];

/// Returns whether `stored` is a shorter run that `run` continues. The error says what else `stored`
/// has.
pub(crate) fn compare(
    stored: &Map<String, Value>,
    run: &Map<String, Value>,
) -> Result<bool, String> {
    let longer = settings(stored).zip(settings(run)).and_then(|(old, new)| old.lengthened(&new));
    let mut expected = stored.clone();
    if let Some(Ok(Value::Object(settings))) = longer.as_ref().map(serde_json::to_value) {
        expected.extend(settings);
    }
    // Report the root cause: another seed changes a new model's weights, and another cfg changes
    // the settings.
    let rank = |name: &&String| (*name != "seed", *name != "model", *name == "schedule");
    let differences = run.keys().chain(stored.keys()).filter(|&it| expected.get(it) != run.get(it));
    let Some(name) = differences.min_by_key(rank) else { return Ok(longer.is_some()) };
    Err(match (FILES.iter().find(|file| file.0 == name), stored.get(name), run.get(name)) {
        (Some((_, difference)), ..) => (*difference).into(),
        (_, old, _) if old != expected.get(name) => format!(
            "--steps {}, not {} (to train that run for longer, add --schedule {})",
            stored["steps"],
            run["steps"],
            expected[name].as_str().unwrap_or_default()
        ),
        (_, Some(old), Some(new)) => format!("--{name} {old}, not {new}"),
        (_, Some(old), None) => format!("--{name} {old}"),
        (_, None, _) => format!("no --{name}"),
    })
}

/// The part of a binding that stays the same when the run is made longer.
pub fn without_length(mut binding: Map<String, Value>) -> Map<String, Value> {
    binding.retain(|name, _| name != "steps" && name != "validate-every");
    if let Some(Value::String(schedule)) = binding.get_mut("schedule") {
        *schedule = schedule::kind(schedule).into();
    }
    binding
}

fn settings(binding: &Map<String, Value>) -> Option<Settings> {
    let mut entries = binding.clone();
    entries.retain(|name, _| FILES.iter().all(|file| file.0 != name));
    serde_json::from_value(entries.into()).ok()
}
