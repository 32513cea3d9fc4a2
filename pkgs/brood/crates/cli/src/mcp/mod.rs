//! `brood mcp`: sandboxes as tools for a model, on standard input and output.
//!
//! The comments on the tools, and on the fields of what they take and give, are what the model reads.

mod checkpoints;
mod code;
mod commands;
mod excerpt;
mod execution;
mod files;
mod guard;
mod sandboxes;

use crate::arguments::mcp::Options;
use crate::client::Client;
use anyhow::{Context, Result};
use excerpt::Excerpt;
use rmcp::handler::server::tool::{ToolCallContext, ToolRouter};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, IntoContents,
    ServerCapabilities, ServerConfig,
};
use rmcp::service::{QuitReason, RequestContext};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt, tool_handler};
use std::time::Duration;
use tokio::sync::Mutex;

struct Server {
    client: Client,
    options: Options,
    tools: ToolRouter<Self>,
    /// Held from counting the sandboxes until the new ones exist.
    admission: Mutex<()>,
}

pub async fn serve(client: Client, options: Options) -> Result<()> {
    let tools = Server::sandbox_tools()
        + Server::command_tools()
        + Server::code_tools()
        + Server::file_tools()
        + Server::checkpoint_tools();
    let server = Server { client, options, tools, admission: Mutex::default() };
    let session = server.serve(rmcp::transport::stdio()).await;
    match session.context("no MCP client began a session on standard input")?.waiting().await? {
        QuitReason::JoinError(error) => Err(error).context("the MCP session failed"),
        _ => Ok(()),
    }
}

#[tool_handler(router = self.tools)]
impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let Options { template, timeout, max_sandboxes, max_output, .. } = &self.options;
        let lifetime =
            humantime::format_duration(Duration::from_millis(self.options.max_timeout.min(*timeout)));
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("brood", env!("CARGO_PKG_VERSION")))
            .with_instructions(format!(
                "A sandbox is a Linux virtual machine for code that should not run on the user's computer. \
                 Create one, pass its id to the other tools, and destroy it when you are done. By default it \
                 comes from the template {template:?} and ends after {lifetime}, with all its files. You can \
                 have {max_sandboxes} at once. An answer has at most {max_output} bytes of each output or file."
            ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let cancellation = context.ct.clone();
        // Dropping a call closes its connection to the daemon, which kills its command.
        let call =
            cancellation.run_until_cancelled(self.tools.call(ToolCallContext::new(self, request, context)));
        let cancelled =
            || Ok(CallToolResult::error(vec![ContentBlock::text("the call was cancelled")]).into());
        let mut response = call.await.unwrap_or_else(cancelled)?;
        // A message can quote an argument of any length.
        if let CallToolResponse::Complete(result) = &mut response
            && result.is_error == Some(true)
        {
            for block in &mut result.content {
                if let ContentBlock::Text(message) = block {
                    message.text = Excerpt::of(message.text.as_bytes(), self.options.max_output).finish().0;
                }
            }
        }
        Ok(response)
    }
}

/// It reaches the model as the tool's result, so that it can put the mistake right.
struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoContents for Failure {
    fn into_contents(self) -> Vec<ContentBlock> {
        vec![ContentBlock::text(format!("{:#}", self.0))]
    }
}

/// Seconds, as the API takes them.
fn milliseconds(seconds: std::num::NonZeroU32) -> u64 {
    u64::from(seconds.get()) * 1000
}
