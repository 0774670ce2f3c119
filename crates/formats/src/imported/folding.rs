//! Folding the nodes that compute a layer's weights from other weights, so that those can be packed
//! and streamed.
//!
//! PyTorch orders an LSTM's gates differently from ONNX, and its exporter leaves the slices and
//! concatenations that reorder them in the graph if the weights are large. It leaves weight
//! normalisation there too.

use std::collections::{BTreeSet, HashMap};

use cloister_graph::{Constant, DType, Data, Dim, Graph, Model, Node, Port, Source, Tensor, Value};

use super::{INLINE_BYTES, ImportedModel};
use crate::Error;

const MOVEMENTS: [&str; 7] =
    ["Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"];
const ARITHMETIC: [&str; 9] =
    ["Add", "Div", "Mul", "Pow", "ReduceL2", "ReduceMean", "ReduceSum", "Sqrt", "Sub"];
/// The most nodes that are folded into one weight, and the most inputs of each.
const MAX_NODES: usize = 64;
/// The memory for the folded weights and the tensors on the way to one. What does not fit is
/// computed in each run instead.
const MAX_BYTES: usize = 128 << 20;
/// The most bytes that are computed for all weights together.
const MAX_WORK: usize = 1 << 30;

/// Makes a weight of each computed input of a layer that follows from weights alone.
pub(super) fn fold_weights(imported: &mut ImportedModel) -> Result<(), Error> {
    let nodes = &imported.model.nodes;
    let foldable = nodes.iter().enumerate().filter(|(_, node)| {
        (MOVEMENTS.contains(&&node.operator[..]) || is_arithmetic(node))
            && node.outputs.len() == 1
            && node.inputs.len() <= MAX_NODES
    });
    let producers: HashMap<&String, usize> =
        foldable.map(|(at, it)| (&it.outputs[0], at)).collect();
    let weights_of = |operators: &[&str]| {
        let layers = nodes.iter().filter(|node| operators.contains(&&node.operator[..]));
        BTreeSet::from_iter(layers.flat_map(|node| node.inputs.iter().skip(1).take(3)))
    };
    let recurrent = weights_of(&["LSTM", "GRU", "RNN"]);
    let wanted = &recurrent | &weights_of(&["Conv", "ConvTranspose", "Gemm", "MatMul"]);
    let (mut folded, mut room, mut work) = (HashMap::new(), MAX_BYTES, 0);
    for name in wanted.into_iter().filter(|name| !name.is_empty() && producers.contains_key(name)) {
        let Some((part, graph)) = extract(imported, &producers, name)? else { continue };
        if !is_worth_folding(&part, &graph, recurrent.contains(name)) {
            continue;
        }
        let (bytes, freed) =
            (graph.values().iter().map(byte_len).sum::<usize>(), freed_after(&graph));
        if work + bytes > MAX_WORK || peak_bytes(&graph, &freed) > room {
            continue;
        }
        if let Some(tensor) = evaluate(imported, &part, &graph, &freed)? {
            (room, work) = (room - tensor.bytes().len(), work + bytes);
            folded.insert(name.clone(), tensor);
        }
    }
    if !folded.is_empty() {
        let is_folded = |name: &String| folded.contains_key(name);
        imported.model.nodes.retain(|node| !node.outputs.iter().any(is_folded));
        imported.weights.extend(folded.into_iter().map(|(name, tensor)| (name, tensor.into())));
        super::nodes::prune(&mut imported.model)?;
    }
    Ok(())
}

fn is_arithmetic(node: &Node) -> bool {
    ARITHMETIC.contains(&&node.operator[..])
}

fn byte_len(value: &Value) -> usize {
    value.len() * value.dtype.size()
}

fn is_worth_folding(part: &Model, graph: &Graph, is_recurrent: bool) -> bool {
    // Other layers read a transposed weight in place, and may share it with an embedding.
    if !part.nodes.iter().any(is_arithmetic) {
        return is_recurrent;
    }
    let given = graph.values().iter().filter(|value| value.op().is_none());
    let result = &graph[graph.outputs()[0]];
    // A run computes 16-bit floats without rounding them, and a broadcast would enlarge the file.
    result.dtype == DType::Float32 && byte_len(result) <= given.map(byte_len).sum()
}

/// For each value of `graph`, those that are no longer needed once it is computed.
fn freed_after(graph: &Graph) -> Vec<Vec<usize>> {
    let mut last_use = Vec::from_iter(0..graph.values().len());
    for (at, value) in graph.values().iter().enumerate() {
        value.operands().iter().for_each(|operand| last_use[operand.0] = at);
    }
    let mut freed = vec![Vec::new(); last_use.len()];
    for (value, at) in last_use.into_iter().enumerate() {
        freed[at].extend(Some(value).filter(|&value| value != graph.outputs()[0].0));
    }
    freed
}

fn peak_bytes(graph: &Graph, freed: &[Vec<usize>]) -> usize {
    let (mut live, mut peak) = (0, 0);
    for (value, freed) in graph.values().iter().zip(freed) {
        live += byte_len(value);
        peak = live.max(peak);
        live -= freed.iter().map(|&at| byte_len(&graph.values()[at])).sum::<usize>();
    }
    peak
}

/// The nodes that compute `output`, as a model whose inputs are the large weights, with its graph.
fn extract(
    imported: &ImportedModel,
    producers: &HashMap<&String, usize>,
    output: &String,
) -> Result<Option<(Model, Graph)>, Error> {
    let (mut pending, mut nodes, mut weights) = (vec![output], BTreeSet::new(), BTreeSet::new());
    while let Some(name) = pending.pop() {
        match producers.get(name) {
            _ if name.is_empty() => {}
            Some(at) if nodes.contains(at) => {}
            Some(&at) if nodes.len() < MAX_NODES => {
                nodes.insert(at);
                pending.extend(&imported.model.nodes[at].inputs);
            }
            None if imported.weights.contains_key(name) => _ = weights.insert(name),
            _ => return Ok(None),
        }
    }
    let mut part = Model {
        opset: imported.model.opset,
        nodes: nodes.into_iter().map(|at| imported.model.nodes[at].clone()).collect(),
        outputs: vec![Port { name: output.clone(), dtype: DType::Float32, shape: Vec::new() }],
        ..Model::default()
    };
    for name in weights {
        let (weight, name) = (&imported.weights[name], name.clone());
        let (dtype, shape) = (weight.dtype, weight.shape.clone());
        if weight.byte_len() <= INLINE_BYTES {
            let data = Data::Inline(weight.tensor()?.bytes().to_vec());
            part.constants.push(Constant { name, dtype, shape, data });
        } else {
            let shape = shape.into_iter().map(Dim::Fixed).collect();
            part.inputs.push(Port { name, dtype, shape });
        }
    }
    // An invalid node is reported when the whole model is resolved.
    let graph = part.resolve(&part.sample().shapes).ok();
    Ok(graph.map(|graph| (part, graph)))
}

fn evaluate(
    imported: &ImportedModel,
    part: &Model,
    graph: &Graph,
    freed: &[Vec<usize>],
) -> Result<Option<Tensor>, Error> {
    let mut values: Vec<Option<Tensor>> = Vec::new();
    for (value, freed) in graph.values().iter().zip(freed) {
        values.push(Some(match &value.source {
            &Source::Input(index) => imported.weights[&part.inputs[index].name].tensor()?,
            Source::Literal(tensor) => Tensor::clone(tensor),
            Source::Computed { op, operands, .. } => {
                let mut out =
                    Tensor::zeros(value.dtype, value.shape.clone()).expect("a valid shape");
                let operand = |index: usize| Some(values[operands.get(index)?.0].as_ref()?.view());
                if op.evaluate(&operand, (value.dtype, &value.shape), out.bytes_mut()).is_err() {
                    return Ok(None);
                }
                out
            }
            _ => return Ok(None),
        }));
        freed.iter().for_each(|&at| values[at] = None);
    }
    Ok(values.swap_remove(graph.outputs()[0].0))
}
