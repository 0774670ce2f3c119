//! Which of a model's weights are parameters. The trainer updates only constants that have a
//! section, and a small weight gets one only if it is found here.
//!
//! Checkpoints are bound to the prepared model's bytes. So the rules for normalisations and tables
//! must not apply to a convolutional network, whose fixed scales and shifts look much the same.

use std::collections::{HashMap, HashSet};

use cloister_graph::{Constant, DType, Node};

use super::{ImportedModel, Weight};
use crate::Error;

/// Their inputs after the first are a scale and a shift.
const NORMALISATIONS: [&str; 5] = [
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
];

/// The index of a node, and the position among its inputs.
type Use = (usize, usize);

/// What a value is, on the way through a normalisation that is written out.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It depends on the inputs' values, and is none of the others.
    Activation,
    Variance,
    Deviation,
    InverseDeviation,
    Normalised,
    /// Normalised, and multiplied by a parameter.
    Scaled,
}

pub(super) fn is_product(node: &Node) -> bool {
    matches!(&node.operator[..], "Conv" | "Gemm" | "MatMul" | "cloister:Linear")
}

impl ImportedModel {
    /// The names of the parameters.
    pub(super) fn parameters(&self) -> HashSet<String> {
        let name = |(node, at): Use| self.model.nodes[node].inputs[at].clone();
        self.uses_of_parameters().into_iter().map(name).collect()
    }

    /// Gives each layer its own copy of a vector that they share only because it still has its
    /// initial value, such as all ones. An exporter may store equal tensors once.
    pub(super) fn separate_parameters(&mut self) -> Result<(), Error> {
        let (stages, mut users) = (self.stages(), HashMap::<String, usize>::new());
        let mut repeated = self.uses_of_parameters();
        repeated.retain(|&(node, at)| {
            let node = &self.model.nodes[node];
            let is_live = node.inputs.iter().any(|name| stages.contains_key(&name[..]));
            let count = users.entry(node.inputs[at].clone()).or_default();
            *count += usize::from(is_live);
            is_live && *count > 1
        });
        // A model that shares whole layers, as ALBERT does, shares their vectors on purpose.
        let is_shared_layer = |&(node, at): &Use| {
            let node = &self.model.nodes[node];
            is_product(node) && !is_vector(&self.weights[&node.inputs[at]])
        };
        if repeated.iter().any(is_shared_layer) {
            return Ok(());
        }
        for (node, at) in repeated {
            let name = &self.model.nodes[node].inputs[at];
            let weight = self.weights[name].clone();
            if is_vector(&weight) && is_uniform(&weight)? {
                let own = self.fresh_name(name);
                self.weights.insert(own.clone(), weight);
                self.model.nodes[node].inputs[at] = own;
            }
        }
        Ok(())
    }

    /// The tables in which tokens are looked up. One that also gives the logits must be stored only
    /// once, or training would untie it.
    pub(super) fn tables(&self) -> HashSet<String> {
        let stages = self.stages();
        let look_ups = self.model.nodes.iter().filter_map(|node| match &node.inputs[..] {
            [table, ids] if node.operator == "Gather" && stages.contains_key(&ids[..]) => {
                self.is_float(table).then(|| table.clone())
            }
            _ => None,
        });
        look_ups.collect()
    }

    /// Ties the matrices of a layer that is applied several times, as in ALBERT. PyTorch's exporter
    /// writes each further use as an Identity, just as it does another layer's equal weights. But it
    /// names that use's nodes after the same module, with a number.
    pub(super) fn tie_repeated_layers(&mut self) {
        if !self.is_beyond_convolutions(&self.stages()) {
            return;
        }
        let identities = self.model.nodes.iter().filter(|node| node.operator == "Identity");
        let sources: HashMap<String, String> = identities
            .filter_map(|node| Some((node.outputs.first()?.clone(), node.inputs.first()?.clone())))
            .collect();
        let mut first_uses = HashMap::new();
        for node in self.model.nodes.iter_mut().filter(|node| is_product(node)) {
            let (Some(module), Some(matrix)) = (node.module(), node.inputs.get_mut(1)) else {
                continue;
            };
            let source = sources.get(matrix).unwrap_or(matrix);
            if self.weights.contains_key(source) {
                let parts = module.split('.').map(|part| match part.rsplit_once('_') {
                    Some((own, number)) if number.parse::<u32>().is_ok() => own,
                    _ => part,
                });
                let layer = (source.clone(), Vec::from_iter(parts).join("."));
                *matrix = first_uses.entry(layer).or_insert_with(|| matrix.clone()).clone();
            }
        }
    }

    /// Whether it takes tokens, or has attention, a look-up, a PReLU, or a normalisation other than
    /// by batch.
    fn is_beyond_convolutions(&self, stages: &HashMap<&str, Stage>) -> bool {
        let is_new = |node: &Node| {
            let is_live =
                |at: usize| node.inputs.get(at).is_some_and(|it| stages.contains_key(&it[..]));
            match &node.operator[..] {
                "Gather" | "MatMul" => is_live(1),
                operator => is_live(0) && (is_normalisation(node) || operator == "PRelu"),
            }
        };
        self.model.inputs.iter().any(|port| port.dtype != DType::Float32)
            || self.model.nodes.iter().any(is_new)
            || stages.values().any(|&stage| stage == Stage::Deviation)
    }

    fn is_float(&self, name: &str) -> bool {
        self.weights.get(name).is_some_and(|it| it.dtype == DType::Float32 && !it.shape.is_empty())
    }

    fn uses_of_parameters(&self) -> Vec<Use> {
        let (nodes, stages) = (&self.model.nodes, self.stages());
        let products = nodes.iter().filter(|node| is_product(node)).flat_map(|node| &node.outputs);
        let products: HashSet<&String> = products.collect();
        let stage = |name: &String| stages.get(&name[..]).copied();
        let is_live_norm = |node: &Node| {
            is_normalisation(node) && node.inputs.iter().any(|it| stage(it).is_some())
        };
        let may_have_tables = self.is_beyond_convolutions(&stages);
        let is_parameter = |node: &Node, name: &String| {
            let follows = |wanted| node.inputs.iter().any(|it| stage(it) == Some(wanted));
            match &node.operator[..] {
                _ if may_have_tables && Constant::is_parameter_name(name) => true,
                "PRelu" => true,
                "Add" => {
                    node.inputs.iter().any(|name| products.contains(name)) || follows(Stage::Scaled)
                }
                "Mul" => follows(Stage::Normalised),
                "Gather" => may_have_tables && self.weights[name].shape.len() > 1,
                "BatchNormalization" | "ConvTranspose" | "Transpose" => true,
                _ => is_product(node) || (is_live_norm(node) && !Constant::is_filler_name(name)),
            }
        };
        let mut uses = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let inputs = node.inputs.iter().enumerate();
            let own = inputs.filter(|(_, name)| self.is_float(name) && is_parameter(node, name));
            uses.extend(own.map(|(at, _)| (index, at)));
        }
        uses
    }

    /// The stage of each value that depends on more than the inputs' shapes.
    fn stages(&self) -> HashMap<&str, Stage> {
        use Stage::*;
        let inputs = self.model.inputs.iter().map(|port| (&port.name[..], Activation));
        let mut stages = HashMap::from_iter(inputs);
        for node in &self.model.nodes {
            let of = Vec::from_iter(node.inputs.iter().map(|name| stages.get(&name[..]).copied()));
            let has_weight = node.inputs.iter().any(|name| self.is_float(name));
            let stage = match (&node.operator[..], &of[..]) {
                ("Shape" | "Size", _) => continue,
                _ if of.iter().all(Option::is_none) => continue,
                ("ReduceMean", _) | ("Add", [Some(Variance), None] | [None, Some(Variance)]) => {
                    Variance
                }
                ("Sqrt", [Some(Variance)]) => Deviation,
                ("Reciprocal", [Some(Deviation)]) | ("Div", [None, Some(Deviation)]) => {
                    InverseDeviation
                }
                ("Div", [Some(_), Some(Deviation)])
                | ("Mul", [Some(_), Some(InverseDeviation)] | [Some(InverseDeviation), Some(_)]) => {
                    Normalised
                }
                ("Mul", _) if has_weight && of.contains(&Some(Normalised)) => Scaled,
                ("Cast" | "Identity" | "Reshape", [Some(stage), ..]) => *stage,
                // PyTorch writes a group normalisation as one of instances, and scales it later.
                ("InstanceNormalization", _)
                    if node.inputs[1..].iter().all(|it| Constant::is_filler_name(it)) =>
                {
                    Normalised
                }
                _ => Activation,
            };
            stages
                .extend(node.outputs.iter().filter(|it| !it.is_empty()).map(|it| (&it[..], stage)));
        }
        stages
    }
}

fn is_normalisation(node: &Node) -> bool {
    NORMALISATIONS.contains(&&node.operator[..])
}

fn is_vector(weight: &Weight) -> bool {
    weight.shape.iter().filter(|&&len| len > 1).count() <= 1
}

fn is_uniform(weight: &Weight) -> Result<bool, Error> {
    Ok(weight.tensor()?.bytes().as_chunks::<4>().0.windows(2).all(|pair| pair[0] == pair[1]))
}

#[cfg(all(test, feature = "files"))]
mod tests {
    use cloister_graph::{Attribute, Data, Dim, Layout, Port, Tensor};

    use super::*;
    use crate::imported::ModelBuilder;

    fn builder(dtype: DType, shape: &[usize]) -> ModelBuilder {
        let mut graph = ModelBuilder::new();
        let shape = shape.iter().map(|&len| Dim::Fixed(len)).collect();
        graph.imported.model.inputs.push(Port { name: "x".into(), dtype, shape });
        graph
    }

    fn ones(graph: &mut ModelBuilder, names: &[&str], shape: &[usize]) {
        let tensor = Tensor::from_values(DType::Float32, shape.into(), std::iter::repeat(1.0_f32));
        let weight = Weight::from(tensor.unwrap());
        graph.imported.weights.extend(names.iter().map(|&name| (name.into(), weight.clone())));
    }

    /// The name and the layout of each section.
    fn sections(mut graph: ModelBuilder, last: &str) -> Vec<(String, Layout)> {
        graph.output("y", last, Vec::new());
        let constants = graph.imported.prepare_to_train(None).unwrap().model.constants;
        let section = |it: Constant| match it.data {
            Data::Section { layout, .. } => Some((it.name, layout)),
            Data::Inline(_) => None,
        };
        constants.into_iter().filter_map(section).collect()
    }

    fn plain(names: &[&str]) -> Vec<(String, Layout)> {
        names.iter().map(|&name| (name.into(), Layout::Plain)).collect()
    }

    /// Divides `x` by the root of `squares`' mean, and then scales and shifts it.
    fn written_out(squares: &str) -> Vec<(String, Layout)> {
        let mut graph = builder(DType::Float32, &[1, 4]);
        ones(&mut graph, &["variance", "scale", "shift"], &[4]);
        let mean = graph.with_lists("ReduceMean", squares, &[&[-1]]);
        let variance = graph.with_floats("Add", &mean, &[1e-5]);
        let deviation = graph.node("Sqrt", &[&variance]);
        let x = graph.node("Div", &["x", &deviation]);
        let x = graph.node("Mul", &["scale", &x]);
        let x = graph.node("Add", &[&x, "shift"]);
        sections(graph, &x)
    }

    #[test]
    fn a_written_out_normalisation_has_parameters_and_a_fixed_scale_has_none() {
        assert_eq!(written_out("x"), plain(&["scale", "shift"]));
        assert_eq!(written_out("variance"), []);
    }

    #[test]
    fn equal_vectors_are_separated_unless_whole_layers_are_shared() {
        let network = |matrices: [&str; 2]| {
            let (mut graph, mut x) = (builder(DType::Float32, &[1, 4]), "x".to_owned());
            ones(&mut graph, &["scale"], &[4]);
            ones(&mut graph, &matrices, &[4, 4]);
            for matrix in matrices {
                x = graph.node("LayerNormalization", &[&x, "scale"]);
                x = graph.node("MatMul", &[&x, matrix]);
            }
            Vec::from_iter(sections(graph, &x).into_iter().map(|(name, _)| name))
        };
        assert_eq!(network(["a", "b"]), ["scale", "a", "scale#1", "b"]);
        assert_eq!(network(["a", "a"]), ["scale", "a"]);
    }

    #[test]
    fn a_table_that_also_gives_the_logits_is_stored_once() {
        let mut graph = builder(DType::Int64, &[2]);
        ones(&mut graph, &["table"], &[8, 4]);
        let x = graph.node("Gather", &["table", "x"]);
        let x = graph.node_with("Gemm", &[&x, "table"], &[("transB", Attribute::Int(1))]);
        assert_eq!(sections(graph, &x), plain(&["table"]));
    }
}
