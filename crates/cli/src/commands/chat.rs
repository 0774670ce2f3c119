//! A conversation with a served language model, one line for each message.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, BufRead, IsTerminal, Read};
use std::pin::pin;
use std::sync::Arc;

use cloister_client::text::Prompt;
use cloister_client::{ErrorKind, Service, Trust};
use cloister_media::text::MAX_TEXT_BYTES;
use cloister_owner::Error;

use super::prompt::{GenerationArgs, ask};
use super::request::choose_model;
use crate::arguments::ClientArgs;
use crate::console::{self, Console};
use crate::runtime;

/// On a terminal, this line starts a new chat.
const NEW_CHAT: &str = "/new";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    client_args: ClientArgs,
    /// The model to talk to, if the service has several. NAME@VERSION calls a kept version
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    generation: GenerationArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let trust = Trust::load(&self.client_args.trust_args.trust)?;
        runtime::block_on(async {
            let service = self.client_args.connect_to_call(trust).await?;
            let model = choose_model(&service, self.model.as_deref())?;
            talk(&service, &model, &self.generation, console).await
        })
    }
}

/// Answers each line of standard input, with all earlier ones as its context.
pub async fn talk(
    service: &Service,
    name: &str,
    args: &GenerationArgs,
    mut console: Console,
) -> Result<(), Error> {
    let (options, mut chat, model) =
        (&args.options()?, args.new_chat(), service.text_model(name).await?);
    // Refuse wrong settings, or a model that cannot chat, before anything is typed.
    options.request(vec![0], model.language()?)?;
    if model.chat_template(false).is_none() {
        return Err(Error::input(format!(
            "the model {name:?} has no chat template, so it only continues text; use \
             `cloister infer --prompt TEXT --raw`"
        )));
    }
    let (is_typed, mut stopped) = (io::stdin().is_terminal(), pin!(runtime::stopped()?));
    if is_typed {
        console::note(format_args!("talking to {name}; {NEW_CHAT} starts over, and Ctrl-D ends"));
    }
    loop {
        if is_typed {
            console::invite("> ");
        }
        let line = tokio::select! {
            line = tokio::task::spawn_blocking(read_line) => line.unwrap_or(Ok(None))?,
            () = &mut stopped => None,
        };
        let Some(line) = line else {
            if is_typed {
                console::invite("\n");
            }
            return Ok(());
        };
        if is_typed && line.trim() == NEW_CHAT {
            chat = args.new_chat();
            continue;
        } else if line.trim().is_empty() {
            continue;
        }
        let mut longer = chat.clone();
        longer.push("user", &line);
        let (shared, prompt) =
            (&RefCell::new((console, stopped.as_mut())), &Prompt::Chat(longer.clone()));
        let turn = |service: Arc<Service>| async move {
            // The model may have been deployed again while the user was typing.
            let model = service.text_model(name).await?;
            let console = shared.borrow().0.answered_by(&model.name, model.version.parse().ok());
            shared.borrow_mut().0 = console;
            let stopped = pin!(poll_fn(|context| shared.borrow_mut().1.as_mut().poll(context)));
            ask((&service, &model), (prompt, options), stopped, console).await
        };
        let answered = service.call(false, turn).await.map(|(answer, _)| answer);
        console = shared.borrow().0;
        match answered {
            Ok(Some(answer)) => {
                longer.push("assistant", &answer);
                chat = longer;
            }
            Ok(None) => return Ok(()),
            Err(error) if is_typed && error.kind() != ErrorKind::System => {
                console::note(format_args!("error: {error}"));
            }
            Err(error) => return Err(error),
        }
    }
}

/// The next line of standard input, without its end or a byte order mark.
fn read_line() -> Result<Option<String>, Error> {
    let (mut line, mut input) = (Vec::new(), io::stdin().lock().take(MAX_TEXT_BYTES as u64 + 1));
    match input.read_until(b'\n', &mut line).map_err(runtime::system("read a message"))? {
        0 => return Ok(None),
        1..=MAX_TEXT_BYTES => {}
        _ => return Err(Error::input(format!("a line is over {} MiB", MAX_TEXT_BYTES >> 20))),
    }
    let line = String::from_utf8(line).ok().filter(|line| !line.contains('\0'));
    let line = line.ok_or_else(|| Error::input("a line is not UTF-8 text; convert the input"))?;
    Ok(Some(line.trim_start_matches('\u{feff}').trim_end_matches(['\n', '\r']).into()))
}
