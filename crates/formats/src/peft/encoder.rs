//! The PyTorch modules that an ONNX encoder's constants were exported from.
//!
//! An exporter transposes a linear layer's matrix, and gives the result a made-up name. The
//! module's name then survives in its bias, and with the TorchScript exporter in its node too.

use std::collections::{BTreeSet, HashMap};

use cloister_graph::{Constant, Model};
use cloister_vault::Reader;

use super::Tensors;
use crate::Error;
use crate::imported::panels;

/// PEFT saves a classifier's modules whose names end in one of these, and needs them to load it.
const HEADS: [&str; 2] = ["classifier", "score"];

pub(super) struct Modules<'a> {
    /// By the name of the constant.
    parameters: HashMap<&'a str, Parameter<'a>>,
    /// The modules that are saved whole.
    pub saved: BTreeSet<String>,
}

pub(super) struct Parameter<'a> {
    /// Its key in PyTorch's `state_dict`.
    name: String,
    constant: &'a Constant,
    is_transposed: bool,
    /// Whether it is the matrix of a linear layer that has no bias in the graph.
    lacks_bias: bool,
}

impl<'a> Modules<'a> {
    /// `trained` has the constants that were trained in full.
    pub fn of(model: &'a Model, trained: &[String]) -> Result<Self, String> {
        let constants: HashMap<&str, &Constant> =
            model.constants.iter().map(|constant| (&constant.name[..], constant)).collect();
        // A constant that has numbered copies was shared, so its name may be another module's.
        let module_of = |constant: &'a Constant, ending: &str| {
            let is_own = !constants.contains_key(&format!("{}#1", constant.name)[..]);
            constant.name.strip_suffix(ending).filter(|_| is_own)
        };
        let mut parameters = HashMap::new();
        let mut add =
            |constant: &'a Constant, name: String, [is_transposed, lacks_bias]: [bool; 2]| {
                parameters.insert(
                    &constant.name[..],
                    Parameter { name, constant, is_transposed, lacks_bias },
                );
            };
        for constant in &model.constants {
            if [".weight", ".bias"].iter().any(|ending| module_of(constant, ending).is_some()) {
                add(constant, constant.name.clone(), [false; 2]);
            }
        }
        let nodes =
            |operator: &'static str| model.nodes.iter().filter(move |it| it.operator == operator);
        let constant = |name: &String| constants.get(&name[..]).copied();
        let transposed: HashMap<&String, &Constant> = nodes("Transpose")
            .filter_map(|node| node.outputs.first().zip(constant(node.inputs.first()?)))
            .collect();
        let biases: HashMap<&String, &Constant> = nodes("Add")
            .filter_map(|node| match &node.inputs[..] {
                [a, b] => constant(a).map(|it| (b, it)).or(constant(b).map(|it| (a, it))),
                _ => None,
            })
            .collect();
        for node in nodes("MatMul").chain(nodes("Gemm")) {
            let Some(operand) = node.inputs.get(1) else { continue };
            let matrix = constant(operand).or(transposed.get(operand).copied());
            let Some(matrix) = matrix.filter(|matrix| matrix.shape.len() == 2) else { continue };
            let added = node.outputs.first().and_then(|output| biases.get(output).copied());
            let bias = node.inputs.get(2).and_then(constant).or(added);
            let own = module_of(matrix, ".weight");
            let module = own.or(bias.and_then(|bias| module_of(bias, ".bias")));
            let Some(module) = module.map(String::from).or_else(|| node.module()) else { continue };
            let has_rows_of_outputs =
                (node.int("transB") == Some(1)) != transposed.contains_key(operand);
            add(
                matrix,
                format!("{module}.weight"),
                [own.is_none() && !has_rows_of_outputs, bias.is_none()],
            );
            bias.into_iter().for_each(|bias| add(bias, format!("{module}.bias"), [false; 2]));
        }

        let mut saved = BTreeSet::from_iter(parameters.values().filter_map(Parameter::head));
        for name in trained {
            let parameter = parameters.get(&name[..]).ok_or_else(|| unnamed(name))?;
            saved.insert(parameter.head().unwrap_or(parameter.module()));
        }
        let saved = saved.into_iter().map(String::from).collect();
        Ok(Self { parameters, saved })
    }

    /// The module of an adapted matrix, unless that is saved whole with its update merged.
    pub fn target(&self, constant: &str) -> Result<Option<&str>, String> {
        let parameter = self.parameters.get(constant).ok_or_else(|| unnamed(constant))?;
        Ok((!self.is_saved(parameter)).then(|| parameter.module()))
    }

    /// The parameters of the modules that are saved whole, in the order of their names.
    pub fn saved_parameters(&self) -> Vec<&Parameter<'a>> {
        let mut found = Vec::from_iter(self.parameters.values().filter(|it| self.is_saved(it)));
        found.sort_by_key(|parameter| &parameter.name);
        found
    }

    fn is_saved(&self, parameter: &Parameter) -> bool {
        parameter.ancestors().any(|module| self.saved.contains(module))
    }
}

impl Parameter<'_> {
    /// Adds it to `tensors` as PyTorch has it.
    pub fn save(&self, reader: &Reader, tensors: &mut Tensors) -> Result<(), Error> {
        let (mut values, mut shape) =
            (panels::read_floats(reader, self.constant)?, self.constant.shape.clone());
        if let ([rows, columns], true) = (&shape[..], self.is_transposed) {
            let value = |at: usize| values[at % rows * columns + at / rows];
            values = (0..values.len()).map(value).collect();
            shape.reverse();
        }
        // An exporter may drop a new head's bias of zeros. PEFT needs it if the module has one.
        if self.lacks_bias {
            let name = format!("{}.bias", self.module());
            tensors.push(&name, vec![shape[0]], &vec![0; 4 * shape[0]]);
        }
        tensors.push(&self.name, shape, bytemuck::cast_slice(&values));
        Ok(())
    }

    /// The modules that contain it, from the outermost.
    fn ancestors(&self) -> impl Iterator<Item = &str> {
        self.name.match_indices('.').map(|(end, _)| &self.name[..end])
    }

    fn module(&self) -> &str {
        self.ancestors().last().expect("its name ends in .weight or .bias")
    }

    fn head(&self) -> Option<&str> {
        self.ancestors().find(|module| HEADS.iter().any(|ending| module.ends_with(ending)))
    }
}

fn unnamed(constant: &str) -> String {
    format!(
        "its ONNX file does not tell which PyTorch module {constant:?} belongs to; export it with \
         optimum-cli, or with dynamo=False, and train again"
    )
}
