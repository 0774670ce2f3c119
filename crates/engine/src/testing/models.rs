//! Models for tests: built node by node, sealed, and evaluated naively.

use cloister_graph::{Attribute, Constant, DType, Data, Dim, Layout, Node, Port, Source, Tensor};
use cloister_kernels::{LANES, WeightMatrix};
use cloister_vault::{Cipher, Key, Kind, Writer};
use tempfile::TempDir;

use crate::Model;

/// A seeded stream of choices.
pub struct Rng(pub u64);

pub struct ModelBuilder {
    pub dice: Rng,
    description: cloister_graph::Model,
    /// Each section's plain content, and the layout to seal it in.
    sections: Vec<(Tensor, Layout)>,
    pub input: Tensor,
    /// Whether all convolutions have their weights in panels, and not only most.
    pub packs: bool,
}

impl Rng {
    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % limit
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    /// Values within `scale` of zero.
    pub fn tensor(&mut self, shape: &[usize], scale: f64) -> Tensor {
        let values = std::iter::repeat_with(|| (self.below(2001) as f64 / 1000.0 - 1.0) * scale);
        Tensor::from_values(DType::Float32, shape.to_vec(), values).unwrap()
    }
}

pub fn ints(values: &[usize]) -> Attribute {
    Attribute::Ints(values.iter().map(|&value| value as i64).collect())
}

impl ModelBuilder {
    /// Its input is called `x`, and its batch may vary.
    pub fn new(mut dice: Rng, shape: &[usize]) -> Self {
        let mut dims: Vec<Dim> = shape.iter().copied().map(Dim::Fixed).collect();
        dims[0] = Dim::Named("batch".into());
        let inputs = vec![Port { name: "x".into(), dtype: DType::Float32, shape: dims }];
        let description = cloister_graph::Model { opset: 17, inputs, ..Default::default() };
        Self {
            input: dice.tensor(shape, 1.0),
            dice,
            description,
            sections: Vec::new(),
            packs: false,
        }
    }

    fn constant(&mut self, tensor: &Tensor, data: Data) -> String {
        let name = format!("c{}", self.description.constants.len());
        let (dtype, shape) = (tensor.dtype(), tensor.shape().to_vec());
        self.description.constants.push(Constant { name: name.clone(), dtype, shape, data });
        name
    }

    pub fn list(&mut self, values: &[i64]) -> String {
        let tensor =
            Tensor::from_values(DType::Int64, vec![values.len()], values.to_vec()).unwrap();
        self.constant(&tensor, Data::Inline(tensor.bytes().to_vec()))
    }

    pub fn floats(&mut self, values: &[f64]) -> String {
        let tensor =
            Tensor::from_values(DType::Float32, vec![values.len()], values.to_vec()).unwrap();
        self.constant(&tensor, Data::Inline(tensor.bytes().to_vec()))
    }

    pub fn weight(&mut self, shape: &[usize], scale: f64, layout: Layout) -> String {
        let tensor = self.dice.tensor(shape, scale);
        self.stored(tensor, layout)
    }

    /// A constant in a section of its own. In panels, its elements must be floats or bytes.
    pub fn stored(&mut self, tensor: Tensor, layout: Layout) -> String {
        let data = Data::Section { index: self.sections.len(), layout: Layout::Plain };
        let name = self.constant(&tensor, data);
        self.sections.push((tensor, layout));
        name
    }

    pub fn node(
        &mut self,
        operator: &str,
        inputs: &[&str],
        attributes: &[(&str, Attribute)],
    ) -> String {
        let name = format!("{operator}{}", self.description.nodes.len());
        self.description.nodes.push(Node {
            name: name.clone(),
            operator: operator.into(),
            inputs: inputs.iter().map(|&name| name.into()).collect(),
            outputs: vec![name.clone()],
            attributes: attributes
                .iter()
                .map(|(key, value)| ((*key).into(), value.clone()))
                .collect(),
        });
        name
    }

    /// A padded convolution whose outputs are about as large as its inputs.
    pub fn convolve(
        &mut self,
        x: &str,
        outputs: usize,
        [size, stride, groups]: [usize; 3],
    ) -> String {
        let depth = self.shape(x)[1] / groups;
        let layout = self.dice.pick(&[Layout::Panels(0), Layout::Panels(0), Layout::Plain]);
        let layout = if self.packs { Layout::Panels(0) } else { layout };
        let scale = (3.0 / (depth * size * size) as f64).sqrt();
        let weights = self.weight(&[outputs, depth, size, size], scale, layout);
        let bias = self.weight(&[outputs], 1.0, Layout::Plain);
        let attributes = [
            ("pads", ints(&[size / 2; 4])),
            ("strides", ints(&[stride; 2])),
            ("group", Attribute::Int(groups as i64)),
        ];
        let count = 2 + self.dice.below(2);
        self.node("Conv", &[x, &weights, &bias][..count], &attributes)
    }

    pub fn output(&mut self, name: &str) {
        self.description.outputs.push(Port {
            name: name.into(),
            dtype: DType::Float32,
            shape: vec![],
        });
    }

    pub fn shape(&mut self, name: &str) -> Vec<usize> {
        self.output(name);
        let graph = self.description.resolve(&[self.input.shape().to_vec()]).unwrap();
        self.description.outputs.pop();
        graph[*graph.outputs().last().unwrap()].shape.clone()
    }

    pub fn seal(&self) -> (TempDir, Model) {
        let mut description = self.description.clone();
        for constant in &mut description.constants {
            if let Data::Section { index, layout } = &mut constant.data {
                *layout = self.sections[*index].1;
            }
        }
        let (folder, key) = (TempDir::new().unwrap(), Key::generate());
        let (path, lens) = (folder.path().join("m.sealed"), description.section_lens().unwrap());
        let (kind, encoded) = ((Kind::Model, Cipher::default()), description.encode().unwrap());
        let mut writer = Writer::create(&path, &key, kind, &encoded, &lens).unwrap();
        for (tensor, layout) in &self.sections {
            let (plain, size) = (tensor.bytes(), tensor.dtype().size());
            let mut stored = plain.to_vec();
            if let Layout::Panels(axis) = *layout {
                let (outputs, depth) = Layout::matrix(axis, tensor.shape()).unwrap();
                stored.resize(layout.stored_len(tensor.shape()).unwrap() * size, 0);
                let matrix = WeightMatrix { outputs, depth, outputs_last: axis == 1 };
                let blocks = 0..outputs.div_ceil(LANES);
                match size {
                    1 => matrix.pack(plain, blocks, &mut stored),
                    _ => matrix.pack(plain.as_chunks::<4>().0, blocks, stored.as_chunks_mut().0),
                }
            }
            writer.write(&stored).unwrap();
        }
        writer.finish().unwrap();
        (folder, Model::open(&path, &key).unwrap())
    }

    /// Every primitive on its own, in `f64`, with no fusion, layouts, pool or kernels.
    pub fn reference(&self, input: &Tensor) -> Vec<Tensor> {
        let graph = self.description.resolve(&[input.shape().to_vec()]).unwrap();
        let mut values: Vec<Tensor> = Vec::new();
        for value in graph.values() {
            let tensor = match &value.source {
                Source::Input(_) => input.clone(),
                Source::Literal(tensor) => Tensor::clone(tensor),
                Source::Stored { section, .. } => self.sections[*section].0.clone(),
                Source::Widened => unreachable!("these weights are plain"),
                Source::Computed { op, operands, .. } => {
                    let mut out = Tensor::zeros(value.dtype, value.shape.clone()).unwrap();
                    let operand = |index: usize| Some(values[operands.get(index)?.0].view());
                    op.evaluate(&operand, (value.dtype, &value.shape), out.bytes_mut()).unwrap();
                    out
                }
            };
            values.push(tensor);
        }
        graph.outputs().iter().map(|output| values[output.0].clone()).collect()
    }
}
