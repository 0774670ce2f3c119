//! Federated averaging: the weighted mean of ONNX models that differ only in their float weights.
//!
//! The result is rebuilt from the parts that were compared, so nothing else from any one file can
//! leak into it.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_graph::{DType, Scalar};
use cloister_vault::Blob;
use prost::Message;

use super::messages::{self, GRAPH_INITIALIZER, MODEL_GRAPH, STRINGS, TENSOR_RAW_DATA};
use super::write::field;
use super::{tensors, wire};
use crate::Error;
use crate::imported::{SourceFile, Weight};

/// The elements that are averaged at a time.
const PIECE_LEN: usize = 16 << 10;

/// One of the models to [`average`].
pub struct WeightedModel {
    /// The ONNX file.
    pub blob: Arc<dyn Blob>,
    /// The file's name in errors.
    pub path: PathBuf,
    /// Its weight in the mean. Only the ratios between the weights matter.
    pub weight: f64,
}

struct Participant {
    path: PathBuf,
    fraction: f64,
    model: messages::Model,
    graph: messages::Graph,
    weights: BTreeMap<String, Weight>,
}

/// Writes the weighted mean of `models` to `sink` as ONNX. After an error, `sink` may hold a part
/// of it. `output` names the sink in errors.
pub fn average(
    models: Vec<WeightedModel>,
    sink: &mut dyn Write,
    output: &Path,
) -> Result<(), Error> {
    let total: f64 = models.iter().map(|model| model.weight).sum();
    if !total.is_normal() || models.iter().any(|model| model.weight < 0.0) {
        return Err(Error::invalid(
            output,
            "give models with weights from 0 up, not all of them 0",
        ));
    }
    let participants = models.into_iter().map(|model| Participant::read(model, total));
    let participants = participants.collect::<Result<Vec<_>, _>>()?;
    let first = &participants[0];
    for other in &participants[1..] {
        if let Some(difference) = first.difference(other) {
            let first = first.path.display();
            let problem = format!(
                "its graph is not that of {first}: {difference}; export the same network in the same way"
            );
            return Err(Error::invalid(&other.path, problem));
        }
    }

    let mut model = first.model.clone();
    model
        .metadata
        .retain(|entry| participants.iter().all(|other| other.model.metadata.contains(entry)));
    let head = |(name, weight): (&String, &Weight)| {
        let (dims, len) = (weight.shape.iter().map(|&len| len as i64).collect(), weight.byte_len());
        let tensor = messages::Tensor {
            dims,
            data_type: weight.dtype as i32,
            name: name.clone(),
            ..Default::default()
        };
        let head = [tensor.encode_to_vec(), field(TENSOR_RAW_DATA, len)].concat();
        ([field(GRAPH_INITIALIZER, head.len() + len), head].concat(), len)
    };
    let (heads, graph): (Vec<_>, _) =
        (first.weights.iter().map(head).collect(), first.graph.encode_to_vec());
    let len = graph.len() + heads.iter().map(|(head, len)| head.len() + len).sum::<usize>();
    let mut put = |bytes: &[u8]| {
        Ok(sink.write_all(bytes).map_err(cloister_vault::Error::io("write", output))?)
    };
    put(&[model.encode_to_vec(), field(MODEL_GRAPH, len), graph].concat())?;
    for (name, (head, _)) in first.weights.keys().zip(heads) {
        put(&head)?;
        mean(&participants, name, &mut put)?;
    }
    Ok(())
}

fn mean(
    participants: &[Participant],
    name: &str,
    put: &mut impl FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    let (dtype, len) =
        (participants[0].weights[name].dtype, participants[0].weights[name].byte_len());
    let is_real =
        matches!(dtype, DType::Float16 | DType::Bfloat16 | DType::Float32 | DType::Float64);
    let readers = participants.iter().map(|participant| participant.weights[name].reader());
    let (readers, size) = (readers.collect::<Result<Vec<_>, _>>()?, dtype.size());
    for start in (0..len).step_by(PIECE_LEN * size) {
        let mut pieces = vec![vec![0; (len - start).min(PIECE_LEN * size)]; participants.len()];
        readers.iter().zip(&mut pieces).try_for_each(|(read, piece)| read(start, piece))?;
        let mut result = pieces[0].clone();
        let refuse = |position: usize, problem: &str| {
            Err(Error::invalid(
                &participants[position].path,
                format!("its weight {name:?} {problem}"),
            ))
        };
        // Elements that are equal in all models are copied, such as a mask's infinity.
        for at in (0..result.len()).step_by(size) {
            let Some(other) =
                pieces.iter().position(|piece| piece[at..at + size] != result[at..at + size])
            else {
                continue;
            };
            if !is_real {
                return refuse(
                    other,
                    "has other whole numbers than the first model's; average before quantizing",
                );
            }
            let values = pieces.iter().map(|piece| dtype.read(piece, at / size).real());
            if let Some(position) = values.clone().position(|value| !value.is_finite()) {
                return refuse(position, "is not finite; train it again");
            }
            let mean = values
                .zip(participants)
                .map(|(value, participant)| value * participant.fraction)
                .sum();
            dtype.write(&mut result, at / size, Scalar::Float(mean));
        }
        put(&result)?;
    }
    Ok(())
}

impl Participant {
    fn read(
        WeightedModel { blob, path, weight }: WeightedModel,
        total: f64,
    ) -> Result<Self, Error> {
        let source_file = SourceFile::of(blob, &path)?;
        let wire::Parsed { mut model, mut graph, initializers } = wire::parse(&source_file)?;
        let invalid = |problem: String| Error::invalid(&path, problem);
        let mut used: HashSet<String> =
            graph.outputs.iter().map(|port| port.name.clone()).collect();
        normalize(&mut graph.nodes, &mut used).map_err(invalid)?;
        for function in &mut model.functions {
            normalize(&mut function.nodes, &mut HashSet::new()).map_err(invalid)?;
        }
        // Old exporters list every weight as an input too, and counters that nothing reads.
        let stored: HashSet<&String> =
            initializers.iter().map(|(tensor, _)| &tensor.name).collect();
        graph.inputs.retain(|port| used.contains(&port.name) || !stored.contains(&port.name));
        let is_tensor = |port: &&messages::ValueInfo| {
            port.kind.as_ref().is_some_and(|kind| kind.tensor.is_some())
        };
        if let Some(port) = graph.inputs.iter().chain(&graph.outputs).find(|port| !is_tensor(port))
        {
            return Err(invalid(format!("{:?} is not a tensor", port.name)));
        }
        let mut weights = BTreeMap::new();
        for (tensor, raw) in initializers.iter().filter(|(tensor, _)| used.contains(&tensor.name)) {
            let weight = tensors::weight(tensor, raw.clone(), &source_file);
            let weight = weight
                .map_err(|problem| invalid(format!("weight {:?}: {problem}", tensor.name)))?;
            weights.insert(tensor.name.clone(), weight);
        }
        (model.producer_name, graph.name) = ("cloister".into(), "model".into());
        Ok(Self { path, fraction: weight / total, model, graph, weights })
    }

    fn difference(&self, other: &Self) -> Option<String> {
        let versions = |participant: &Self| {
            (participant.model.ir_version, participant.model.opset_import.clone())
        };
        let (own, others) = (&self.graph, &other.graph);
        let mut nodes = own.nodes.iter().zip(&others.nodes).enumerate();
        let type_and_shape = |participant: &Self, name| {
            participant.weights.get(name).map(|weight| (weight.dtype, weight.shape.clone()))
        };
        let mut names = self.weights.keys().chain(other.weights.keys());
        if versions(self) != versions(other) {
            Some("it has another version of ONNX or of its operators".into())
        } else if own.nodes.len() != others.nodes.len() {
            Some(format!("it has {} nodes, not {}", others.nodes.len(), own.nodes.len()))
        } else if let Some((position, (_, node))) = nodes.find(|(_, (own, other))| own != other) {
            Some(format!("node {position}, a {:?}, differs", node.op_type))
        } else if self.model.functions != other.model.functions {
            Some("it has other functions".into())
        } else if let Some(name) =
            names.find(|&name| type_and_shape(self, name) != type_and_shape(other, name))
        {
            Some(format!("the weight {name:?} is missing, or has another type or shape"))
        } else {
            (own != others).then(|| "it has other inputs or outputs".into())
        }
    }
}

/// Drops node names, sorts attributes, refuses attributes that would be lost, and adds the names
/// that the nodes read to `used`.
fn normalize(nodes: &mut [messages::Node], used: &mut HashSet<String>) -> Result<(), String> {
    for node in nodes {
        node.name.clear();
        node.attributes.sort_by(|a, b| a.name.cmp(&b.name));
        used.extend(node.inputs.iter().cloned());
        for attribute in &mut node.attributes {
            if attribute.kind > STRINGS {
                return Err(format!(
                    "the attribute {:?} is of a kind that is not supported",
                    attribute.name
                ));
            }
            if let Some(branch) = &mut attribute.graph {
                used.extend(branch.outputs.iter().map(|port| port.name.clone()));
                normalize(&mut branch.nodes, used)?;
            }
        }
    }
    Ok(())
}
