//! Comparing tensors with the digests in receipts.

use std::path::Path;

use cloister_graph::{Tensor, View};
use cloister_media::arrays;
use cloister_protocol::inference::receipt::{Claims, TensorDigest};
use cloister_protocol::inference::{ModelMetadata, ModelParameters, TensorMetadata};

use super::{Receipts, refuse};
use crate::Error;

const RAW: &str = "if the client has processed the model's outputs, as it does for texts and \
                   detectors, check the file that `infer --transcript` writes";

/// What is needed to turn files into the inputs of the receipts' model.
pub fn model_of(Receipts { all, .. }: &Receipts) -> Result<ModelMetadata, Error> {
    let claims = &all[0].claims;
    let port = |TensorDigest { name, datatype, shape, .. }: &TensorDigest| {
        let datatype = datatype.clone().try_into().map_err(Error::input)?;
        let shape = shape.iter().map(|len| *len as i64).collect();
        Ok(TensorMetadata { name: name.clone(), datatype, shape })
    };
    let (inputs, parameters) = match &claims.recipe {
        Some(recipe) => (recipe.inputs.clone(), recipe.parameters.clone()),
        None => (
            claims.inputs.iter().map(port).collect::<Result<_, Error>>()?,
            ModelParameters::default(),
        ),
    };
    let (name, (versions, platform, outputs)) = (claims.model.clone(), Default::default());
    Ok(ModelMetadata { name, versions, platform, inputs, outputs, parameters })
}

/// Checks that `requests` has the inputs of each receipt, in the model's order.
pub fn check_inputs(
    Receipts { all, .. }: &Receipts,
    requests: impl ExactSizeIterator<Item = Vec<Tensor>>,
) -> Result<(), Error> {
    if requests.len() != all.len() {
        let (given, signed) = (requests.len(), all.len());
        return Err(refuse(format!(
            "the input takes {given} requests, but the answer took {signed}"
        )));
    }
    all.iter().zip(requests).try_for_each(|(receipt, tensors)| {
        let Claims { salt, inputs, .. } = &receipt.claims;
        let digest = |(signed, tensor): (&TensorDigest, &Tensor)| {
            TensorDigest::of(salt, &signed.name, tensor.view())
        };
        compare("input", inputs, &Vec::from_iter(inputs.iter().zip(&tensors).map(digest)))
    })
}

/// Checks that the arrays at `path` are the receipts' outputs, joined along their first axes.
pub fn check_outputs(Receipts { all, .. }: &Receipts, path: &Path) -> Result<(), Error> {
    let arrays = arrays::read(path)?.ok_or_else(|| {
        Error::input(format!("{} is no .npz or .npy file; {RAW}", path.display()))
    })?;
    let signed = &all[0].claims.outputs;
    let name = |name: &Option<String>| name.clone().or(Some(signed.first()?.name.clone()));
    let mut names = Vec::from_iter(arrays.iter().filter_map(|(own, _)| name(own)));
    let mut expected = Vec::from_iter(signed.iter().map(|output| output.name.clone()));
    let order = names.clone();
    for list in [&mut names, &mut expected] {
        list.sort();
    }
    expected.dedup();
    if names != expected {
        return Err(refuse(format!(
            "the receipt covers the outputs {expected:?}, not {names:?}; {RAW}"
        )));
    }
    for (name, (_, tensor)) in order.iter().zip(&arrays) {
        let (whole, mut rest) = (tensor.view(), tensor.bytes());
        for Claims { salt, outputs, .. } in all.iter().map(|receipt| &receipt.claims) {
            let signed = outputs.iter().find(|output| output.name == *name);
            let mut shape = whole.shape.to_vec();
            if let (true, Some(rows), Some(signed)) = (all.len() > 1, shape.first_mut(), signed) {
                *rows = signed.shape.first().map_or(0, |len| *len.min(rows));
            }
            let len = shape.iter().product::<usize>() * whole.dtype.size();
            let bytes = rest.split_off(..len).ok_or_else(|| mismatch("output", name))?;
            if signed != Some(&TensorDigest::of(salt, name, View { shape: &shape, bytes, ..whole }))
            {
                return Err(mismatch("output", name));
            }
        }
        rest.is_empty().then_some(()).ok_or_else(|| mismatch("output", name))?;
    }
    Ok(())
}

/// `what` is `input` or `output`.
pub(super) fn compare(
    what: &str,
    signed: &[TensorDigest],
    found: &[TensorDigest],
) -> Result<(), Error> {
    let differs = |&at: &usize| signed.get(at) != found.get(at);
    match (0..signed.len().max(found.len())).find(differs) {
        Some(at) => Err(mismatch(what, &signed.get(at).unwrap_or_else(|| &found[at]).name)),
        None => Ok(()),
    }
}

fn mismatch(what: &str, name: &str) -> Error {
    refuse(format!("the {what} {name:?} is not the one that the receipt is for"))
}
