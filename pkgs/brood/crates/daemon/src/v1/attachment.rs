//! A client's hold on a command.

use brood_core::pools::ladder::AfterReply;
use brood_core::sandbox::{RunGuard, Sandbox, describe};
use brood_core::support::keep_until_exit;
use brood_core::vm::execution::Execution;
use brood_core::vm::{CommandEvent, Ending};
use brood_core::{Context, Core, Result};
use std::sync::Arc;

/// A request's hold on a command. Dropping it kills a command that it owns, and the sandbox of a `run`.
pub struct Attachment {
    pub core: Arc<Core>,
    /// The sandbox as it was when the request began.
    sandbox: Sandbox,
    execution: Execution,
    /// Where in the output this request began.
    pub output_offset: u64,
    /// How much stdin the command had had by then.
    pub stdin_offset: u64,
    pub run: Option<RunGuard>,
    pub after_reply: Option<AfterReply>,
}

impl Attachment {
    pub fn new(core: Arc<Core>, sandbox: Sandbox, execution: Execution) -> Self {
        Self { core, sandbox, execution, output_offset: 0, stdin_offset: 0, run: None, after_reply: None }
    }

    /// Returns the sandbox's id and the command's number.
    pub fn name(&self) -> (String, u64) {
        (self.sandbox.id().into(), self.execution.id())
    }

    pub fn describe_sandbox(&self) -> brood_api::Sandbox {
        describe(&self.sandbox)
    }

    /// Says whether the command is this request's own, and not a background one that it follows.
    pub fn owns_command(&self) -> bool {
        self.execution.owned().is_some()
    }

    /// Has the worker keep the command's output, until [`Self::rewind`].
    pub async fn detach(&self) -> Result<()> {
        self.execution.owned().context("it is not ours")?.detach().await
    }

    /// Goes on from this place in the output, for a client that has come back.
    pub async fn rewind(&mut self, output_offset: u64) -> Result<()> {
        self.stdin_offset = self.execution.rewind(output_offset).await?;
        self.output_offset = output_offset;
        Ok(())
    }

    /// Lets go of the command and its sandbox without killing them. The daemon is about to exit.
    pub fn leave_to_next_daemon(self) {
        keep_until_exit(self);
    }

    /// Returns what the command does next. Once `time_to_leave` has come it returns `None`, and the command is to be
    /// left to the next daemon.
    pub async fn next(&mut self, time_to_leave: impl Future<Output = ()>) -> Option<Result<CommandEvent>> {
        let event = tokio::select! {
            biased;
            () = time_to_leave => None,
            event = self.execution.next() => Some(event),
        };
        let mut event = match event {
            // The rest of its `input` is in our memory only, so we stay for as long as we can.
            None if self.execution.is_feeding() => self.execution.next().await,
            event => event?,
        };
        if let Some(run) = &mut self.run {
            if matches!(event, Ok(CommandEvent::Ended(_)))
                && let Err(error) = run.write_out_volumes(&self.core.launcher).await
            {
                event = Err(error);
            }
            run.outcome = ending_after(&event);
        }
        Some(event)
    }
}

/// Says how the sandbox of a `run` ends, if this event was its command's last.
fn ending_after(event: &Result<CommandEvent>) -> Option<Ending> {
    match event {
        Ok(CommandEvent::Output(..)) => None,
        Ok(CommandEvent::Ended(end)) => {
            let (cause, reason) = end.of_sandbox();
            Some(Ending::new(cause.into(), reason))
        }
        Err(error) => Some(Ending::failed(error)),
    }
}
