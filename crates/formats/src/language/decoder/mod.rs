//! The parts that the graphs of all families are built from.

mod weights;

use std::collections::HashSet;

use cloister_graph::{Attribute, CausalAttention, DType, Dim, Language, Port};

pub(crate) use self::weights::linear_module;
use super::quantize::Sensitivity;
use super::rope::Rope;
use super::skeleton::Constants;
use super::tensor::{Tensors, about};
use super::{Config, Quantize, Refusal};
use crate::ImportedModel;
use crate::imported::ModelBuilder;

pub(super) const MAX_LAYERS: usize = 1024;
/// The most values in a token's state, anywhere in a layer.
pub(super) const MAX_WIDTH: usize = 1 << 17;
/// The first version with Swish.
const OPSET: u32 = 24;
const INPUT: &str = "input_ids";

/// A tensor's name in Hugging Face's checkpoints and in GGUF, without its layer and its ending.
pub(super) type Name = [&'static str; 2];
/// The name of a value in the graph.
pub(super) type Built = Result<String, Refusal>;

const TABLE: Name = ["model.embed_tokens", "token_embd"];
const HEAD: Name = ["lm_head", "output"];
const QUERIES: Name = ["self_attn.q_proj", "attn_q"];
const KEYS: Name = ["self_attn.k_proj", "attn_k"];
const VALUES: Name = ["self_attn.v_proj", "attn_v"];
const MIXED: Name = ["self_attn.o_proj", "attn_output"];
const GATE: Name = ["mlp.gate_proj", "ffn_gate"];
const UP: Name = ["mlp.up_proj", "ffn_up"];
const DOWN: Name = ["mlp.down_proj", "ffn_down"];

/// Whose conventions the tensors follow.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    HuggingFace,
    Gguf,
}

pub(super) struct Sizes {
    pub vocabulary: usize,
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// The cosines and sines of each token's angles.
pub(super) struct Rotation([String; 2]);

/// How one layer attends.
#[derive(Clone, Copy)]
pub(super) struct Attention<'a> {
    pub rotation: &'a Rotation,
    /// The factor for the scores, if it is not the usual one for the size of a head.
    pub scale: Option<f64>,
    pub window: Option<usize>,
    /// Whether the queries, keys and values have a bias, and whether the output has.
    pub biases: [bool; 2],
    /// Whether each head of the queries and keys is normalised.
    pub normalises_heads: bool,
    /// Whether RoPE pairs neighbours in a head.
    pub interleaved: bool,
}

/// Builds a graph, and takes each tensor from the checkpoint as a node needs it.
pub(super) struct Decoder<'a> {
    pub config: &'a Config,
    pub dialect: Dialect,
    pub sizes: Sizes,
    pub graph: ModelBuilder,
    /// Added to the weights of every normalisation.
    pub norm_offset: f32,
    /// The longest context that a RoPE scaling reaches.
    pub longest_context: usize,
    tensors: &'a Tensors,
    used: HashSet<&'a str>,
    constants: Constants,
    quantize: Option<Quantize>,
    layer: Option<usize>,
    /// The constant that gives the logits, if that is the embedding table.
    tied: Option<String>,
}

impl<'a> Attention<'a> {
    pub fn new(rotation: &'a Rotation) -> Self {
        let (normalises_heads, interleaved) = (false, false);
        Self {
            rotation,
            scale: None,
            window: None,
            biases: [false; 2],
            normalises_heads,
            interleaved,
        }
    }
}

impl Sizes {
    fn of(config: &Config) -> Result<Self, String> {
        let hidden = config.required("hidden_size", MAX_WIDTH)?;
        let heads = config.required("num_attention_heads", MAX_WIDTH)?;
        let kv_heads = config.count("num_key_value_heads", MAX_WIDTH)?.unwrap_or(heads);
        let head_dim = config.count("head_dim", MAX_WIDTH)?.unwrap_or(hidden / heads);
        let most = CausalAttention::MAX_HEAD_DIM.min(MAX_WIDTH / heads);
        if !head_dim.is_multiple_of(2) || !(2..=most).contains(&head_dim) {
            return Err(format!("its head_dim of {head_dim} is not even and from 2 to {most}"));
        }
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("its {heads} heads cannot share {kv_heads} key and value heads"));
        }
        Ok(Self {
            vocabulary: config.required("vocab_size", Language::MAX_VOCABULARY)?,
            layers: config.required("num_hidden_layers", MAX_LAYERS)?,
            intermediate: config.required("intermediate_size", MAX_WIDTH)?,
            hidden,
            heads,
            kv_heads,
            head_dim,
        })
    }
}

impl<'a> Decoder<'a> {
    pub fn new(
        config: &'a Config,
        tensors: &'a Tensors,
        dialect: Dialect,
        quantize: Option<Quantize>,
    ) -> Result<Self, String> {
        Ok(Self {
            config,
            dialect,
            sizes: Sizes::of(config)?,
            graph: ModelBuilder::new(),
            norm_offset: 0.0,
            longest_context: 0,
            tensors,
            used: HashSet::new(),
            constants: Constants::new(),
            quantize,
            layer: None,
            tied: None,
        })
    }

    /// Looks up the input's tokens.
    pub fn embed(&mut self) -> Built {
        let (mut table, head) = (self.name(TABLE, "weight"), self.name(HEAD, "weight"));
        let is_declared = self.config.is_set("tie_word_embeddings")?;
        let is_tied = match (self.tensors.get(&table), self.tensors.get(&head)) {
            (Some(own), Some(other)) if own.equals(other)? => {
                self.take(&head, &other.shape)?;
                self.constants.insert(head, table.clone());
                true
            }
            (Some(_), Some(_)) if is_declared => {
                let problem = "it differs from the embeddings, although tie_word_embeddings is \
                               true; set that to false in config.json, or remove the tensor";
                return Err(about(&head, problem).into());
            }
            (None, Some(_)) if is_declared => {
                table = head;
                true
            }
            _ => is_declared,
        };
        let sensitivity = if is_tied { Sensitivity::Output } else { Sensitivity::Usual };
        self.matrix(&table, [self.sizes.vocabulary, self.sizes.hidden], sensitivity)?;
        self.tied = is_tied.then(|| table.clone());
        self.graph.layer = "embedding".into();
        Ok(self.graph.node("cloister:Embedding", &[&table, INPUT]))
    }

    /// Computes the angles once, for all layers that use `rope`.
    pub fn rotation(&mut self, mut rope: Rope) -> Result<Rotation, Refusal> {
        // GGUF stores Llama 3's scaling as a divisor for each frequency.
        let (name, pairs) = ("rope_freqs.weight", rope.frequencies.len());
        if self.dialect == Dialect::Gguf && self.tensors.contains_key(name) {
            let divisors = self.floats(name, pairs)?.into_iter().map(f64::from);
            rope.frequencies.iter_mut().zip(divisors).for_each(|(own, divisor)| *own /= divisor);
        }
        if !rope
            .frequencies
            .iter()
            .chain([&rope.attention_factor])
            .all(|&it| (it as f32).is_finite())
        {
            return Err("its RoPE settings give frequencies that are not finite".into());
        }
        self.longest_context = self.longest_context.max(rope.reach);
        let graph = &mut self.graph;
        graph.layer = "rope".into();
        let frequencies = graph.constant(DType::Float32, &[pairs], rope.frequencies);
        let positions = graph.node("cloister:Positions", &[INPUT]);
        let angles = graph.node("Mul", &[&positions, &frequencies]);
        Ok(Rotation(["Cos", "Sin"].map(|operator| {
            let wave = graph.node(operator, &[&angles]);
            graph.times(&wave, rope.attention_factor as f32)
        })))
    }

    /// Passes `x` through each `layer`, and ends the graph with the logits.
    pub fn stack(
        &mut self,
        mut x: String,
        mut layer: impl FnMut(&mut Self, usize, &str) -> Built,
    ) -> Result<(), Refusal> {
        for index in 0..self.sizes.layers {
            (self.layer, self.graph.layer) = (Some(index), format!("layer_{index}"));
            x = layer(self, index, &x)?;
        }
        (self.layer, self.graph.layer) = (None, "head".into());
        let x = self.norm(&x, ["model.norm", "output_norm"])?;
        let head = self.tied.clone().unwrap_or_else(|| self.name(HEAD, "weight"));
        if self.tied.is_none() {
            self.matrix(&head, [self.sizes.vocabulary, self.sizes.hidden], Sensitivity::Output)?;
        }
        self.graph.node("cloister:Linear", &[&x, &head]);
        Ok(())
    }

    /// RMS normalisation of a token's state.
    pub fn norm(&mut self, x: &str, name: Name) -> Built {
        self.norm_of(x, name, self.sizes.hidden)
    }

    pub fn add(&mut self, a: &str, b: &str) -> String {
        self.graph.node("Add", &[a, b])
    }

    pub fn attention(&mut self, x: &str, attention: Attention) -> Built {
        let Sizes { hidden, heads, kv_heads, head_dim, .. } = self.sizes;
        let Attention { rotation: Rotation([cos, sin]), biases, .. } = attention;
        let shape = |heads| [heads * head_dim, hidden];
        let mut q = self.linear(x, QUERIES, shape(heads), biases[0])?;
        let mut k = self.linear(x, KEYS, shape(kv_heads), biases[0])?;
        let v = self.linear(x, VALUES, shape(kv_heads), biases[0])?;
        if attention.normalises_heads {
            q = self.norm_heads(&q, ["self_attn.q_norm", "attn_q_norm"])?;
            k = self.norm_heads(&k, ["self_attn.k_norm", "attn_k_norm"])?;
        }
        let scale = attention.scale.unwrap_or((head_dim as f64).sqrt().recip());
        let int = |number: usize| Attribute::Int(number as i64);
        let mut attributes = vec![
            ("heads", int(heads)),
            ("kv_heads", int(kv_heads)),
            ("scale", Attribute::Float(scale as f32)),
        ];
        attributes.extend(attention.window.map(|window| ("window", int(window))));
        attributes.extend(attention.interleaved.then(|| ("interleaved", int(1))));
        let inputs = [&q, &k, &v, cos, sin].map(String::as_str);
        let mixed = self.graph.node_with("cloister:CausalAttention", &inputs, &attributes);
        let shape = [hidden, heads * head_dim];
        self.linear(&mixed, MIXED, shape, biases[1])
    }

    /// The gated feed-forward network, whose activation the setting `key` names.
    pub fn feed_forward(&mut self, x: &str, key: &str, has_bias: bool) -> Built {
        let Sizes { hidden, intermediate, .. } = self.sizes;
        let gate = self.linear(x, GATE, [intermediate, hidden], has_bias)?;
        let up = self.linear(x, UP, [intermediate, hidden], has_bias)?;
        let gate = match self.config.text(key)? {
            Some("silu" | "swish") => self.graph.node("Swish", &[&gate]),
            Some("gelu") => self.graph.node("Gelu", &[&gate]),
            Some("gelu_pytorch_tanh" | "gelu_new") => {
                let tanh = [("approximate", Attribute::Text("tanh".into()))];
                self.graph.node_with("Gelu", &[&gate], &tanh)
            }
            _ => return Err(self.config.unsupported(key).into()),
        };
        let gated = self.graph.node("Mul", &[&gate, &up]);
        self.linear(&gated, DOWN, [hidden, intermediate], has_bias)
    }

    /// Declares the input and the output, and refuses a tensor that no node has used.
    pub fn finish(self, language: Language) -> Result<(ImportedModel, Constants), Refusal> {
        // Older checkpoints store RoPE's frequencies, which `transformers` computes anew too.
        let is_left = |name: &&String| {
            !self.used.contains(&name[..]) && !name.ends_with(".rotary_emb.inv_freq")
        };
        if let Some(name) = self.tensors.keys().find(is_left) {
            let problem = "the model's family and settings have no use for it, so the answers \
                           could be wrong; Cloister does not support this variant";
            return Err(about(name, problem).into());
        }
        let mut imported = self.graph.imported;
        let (model, mut shape) =
            (&mut imported.model, ["batch", "length"].map(|it| Dim::Named(it.into())).to_vec());
        model.inputs = vec![Port { name: INPUT.into(), dtype: DType::Int64, shape: shape.clone() }];
        shape.push(Dim::Fixed(language.vocabulary));
        model.outputs = vec![Port { name: "logits".into(), dtype: DType::Float32, shape }];
        model.nodes.last_mut().expect("the head is there").outputs = vec!["logits".into()];
        model.bounds.insert("length".into(), language.context);
        (model.opset, model.language) = (OPSET, Some(language));
        Ok((imported, self.constants))
    }

    /// GGUF declares no biases: a layer has those that are in the file.
    fn linear(&mut self, x: &str, name: Name, shape: [usize; 2], has_bias: bool) -> Built {
        let (matrix, bias) = (self.name(name, "weight"), self.name(name, "bias"));
        // The first and the last eighth of the layers, and every third between them.
        let (index, count) = (self.layer.unwrap_or(0), self.sizes.layers);
        let is_sensitive = [VALUES, DOWN].contains(&name)
            && (index < count / 8 || index >= 7 * count / 8 || (index - count / 8) % 3 == 2);
        self.matrix(
            &matrix,
            shape,
            if is_sensitive { Sensitivity::High } else { Sensitivity::Usual },
        )?;
        let product = self.graph.node("cloister:Linear", &[x, &matrix]);
        if !(if self.dialect == Dialect::Gguf {
            self.tensors.contains_key(&bias)
        } else {
            has_bias
        }) {
            return Ok(product);
        }
        self.vector(&bias, shape[0], 0.0)?;
        Ok(self.add(&product, &bias))
    }

    fn norm_heads(&mut self, x: &str, name: Name) -> Built {
        let heads = self.graph.with_lists("Reshape", x, &[&[0, 0, -1, self.sizes.head_dim as i64]]);
        let normalised = self.norm_of(&heads, name, self.sizes.head_dim)?;
        Ok(self.graph.with_lists("Reshape", &normalised, &[&[0, 0, -1]]))
    }

    fn norm_of(&mut self, x: &str, name: Name, width: usize) -> Built {
        let (scale, epsilon) =
            (self.name(name, "weight"), self.config.required_positive("rms_norm_eps")?);
        self.vector(&scale, width, self.norm_offset)?;
        let epsilon = [("epsilon", Attribute::Float(epsilon as f32))];
        Ok(self.graph.node_with("RMSNormalization", &[x, &scale], &epsilon))
    }
}
