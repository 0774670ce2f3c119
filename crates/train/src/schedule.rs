//! Learning-rate schedules. They use `libm`, which gives the same bits on every system.
//!
//! `cosine` and `poly` depend on the length of the run. So that a run can be made longer without
//! changing the steps that it has done, `@` lists its earlier lengths, as in `cosine@300,500`. Each
//! step follows the schedule of the shortest run that has it.

/// The factor of the learning rate after `done` of `steps`, or `None` if `schedule` is malformed.
pub(crate) fn factor(schedule: &str, done: u64, steps: u64) -> Option<f64> {
    let number = |text: &str| text.parse().ok().filter(|number: &f64| (0.0..1e6).contains(number));
    let (kind, length) = match schedule.split_once('@') {
        Some((kind, earlier)) if depends_on_length(kind) => (kind, length(earlier, done, steps)?),
        _ => (schedule, steps),
    };
    let progress = done as f64 / length as f64;
    Some(match kind.split(':').collect::<Vec<_>>()[..] {
        ["constant"] => 1.0,
        ["cosine"] => (1.0 + libm::cos(std::f64::consts::PI * progress)) / 2.0,
        ["poly", power] => libm::pow(1.0 - progress, number(power)?),
        ["step", every, by] => {
            libm::pow(number(by)?, done.checked_div(every.parse().ok()?)? as f64)
        }
        ["steps", list] => list.split(',').try_fold(1.0, |total, entry| {
            let (step, by) = entry.split_once('=')?;
            let (step, by) = (step.parse::<u64>().ok()?, number(by)?);
            Some(if done >= step { total * by } else { total })
        })?,
        _ => return None,
    })
}

/// The schedule with which a longer run begins exactly as a run of `steps` did. That is `wanted`, if
/// it does.
pub(crate) fn of_longer_run(schedule: &str, steps: u64, wanted: &str) -> String {
    let least = match (depends_on_length(schedule), schedule.contains('@')) {
        (false, _) => return schedule.into(),
        (true, false) => format!("{schedule}@{steps}"),
        (true, true) => format!("{schedule},{steps}"),
    };
    if wanted.starts_with(&format!("{least},")) { wanted.into() } else { least }
}

/// `schedule` without its earlier lengths.
pub(crate) fn kind(schedule: &str) -> &str {
    schedule.split_once('@').map_or(schedule, |(kind, _)| kind)
}

fn depends_on_length(schedule: &str) -> bool {
    schedule.starts_with("cosine") || schedule.starts_with("poly")
}

/// The first length that is over `done`. The `earlier` ones must rise, and stay below `steps`.
fn length(earlier: &str, done: u64, steps: u64) -> Option<u64> {
    let earlier = earlier.split(',').map(|length| length.parse().ok());
    let lengths: Vec<u64> =
        [Some(0)].into_iter().chain(earlier).chain([Some(steps)]).collect::<Option<_>>()?;
    lengths.is_sorted_by(|a, b| a < b).then(|| lengths.into_iter().find(|&length| length > done))?
}
