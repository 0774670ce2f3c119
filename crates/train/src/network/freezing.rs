//! Applies `--freeze` and `--train-only`.

use cloister_graph::{Data, Model};
use wildmatch::WildMatch;

use super::Network;
use crate::{Error, Settings};

/// The most layers that an error lists.
const LISTED: usize = 300;

pub(super) fn choose(
    network: &mut Network,
    model: &Model,
    settings: &Settings,
) -> Result<(), Error> {
    let sections =
        model.constants.iter().filter(|constant| matches!(constant.data, Data::Section { .. }));
    let sections: Vec<&str> = sections.map(|constant| &constant.name[..]).collect();
    // A pattern can match a layer's node name, or the name of any of its parameters.
    let mut names: Vec<Vec<&str>> = vec![Vec::new(); network.layers.len()];
    for parameter in &network.parameters {
        names[parameter.layer]
            .extend([&network.layers[parameter.layer].name, sections[parameter.section]]);
    }
    let (frozen, chosen) =
        (matching(&names, &settings.freeze)?, matching(&names, &settings.train_only)?);
    let is_trainable = |index: usize| {
        !names[index].is_empty()
            && !frozen[index]
            && (chosen[index] || settings.train_only.is_empty())
    };
    let is_trainable: Vec<bool> = (0..names.len()).map(is_trainable).collect();
    if !is_trainable.contains(&true) {
        return Err(Error::Unfit(
            "nothing is left to train: all layers are frozen, or have no weights".into(),
        ));
    }
    network
        .layers
        .iter_mut()
        .zip(is_trainable)
        .for_each(|(layer, is_trainable)| layer.is_trainable = is_trainable);
    Ok(())
}

/// Whether each layer matches any of `patterns`. A pattern that matches no layer is an error.
fn matching(layers: &[Vec<&str>], patterns: &[String]) -> Result<Vec<bool>, Error> {
    let mut found = vec![false; layers.len()];
    for pattern in patterns {
        let forms = ["", "/*", ".*"]
            .map(|rest| WildMatch::new(&format!("{}{rest}", pattern.trim_matches('/'))));
        let fits =
            |name: &&str| forms.iter().any(|form| form.matches(name.trim_start_matches('/')));
        let hits: Vec<usize> =
            (0..layers.len()).filter(|&index| layers[index].iter().any(fits)).collect();
        if hits.is_empty() {
            let known = layers.iter().filter_map(|names| names.first_chunk());
            let known: Vec<_> =
                known.take(LISTED).map(|[node, weights]| format!("{node} ({weights})")).collect();
            return Err(Error::Unfit(format!(
                "{pattern:?} names no layer with weights; there are:\n  {}",
                known.join("\n  ")
            )));
        }
        hits.into_iter().for_each(|index| found[index] = true);
    }
    Ok(found)
}
