//! Answers a registry's Basic or Bearer challenge.

use crate::client::Client;
use crate::fault::Fault;
use crate::reply::Reply;
use crate::request::Request;
use crate::urls;
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::Credential;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::header::CONTENT_TYPE;
use serde_json::Value;
use std::collections::BTreeMap;
use url::Url;

const MAX_TOKEN_BODY: usize = 256 << 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub enum Challenge {
    Basic,
    Bearer(BTreeMap<String, String>),
}

impl Challenge {
    pub fn of(reply: &Reply) -> Option<Self> {
        let mut basic = false;
        let mut bearer = None;
        let mut in_bearer = false;
        for item in reply.headers("www-authenticate").flat_map(items) {
            let (left, value) = item.split_once('=').unwrap_or((&item, ""));
            let left = left.to_ascii_lowercase();
            let mut words = left.split_whitespace();
            let key = if item.contains('=') { words.next_back() } else { None };
            if let Some(scheme) = words.next() {
                basic |= scheme == "basic";
                in_bearer = scheme == "bearer" && bearer.is_none();
            }
            if let Some(key) = key.filter(|_| in_bearer) {
                bearer.get_or_insert_with(BTreeMap::new).insert(key.to_owned(), value.trim().to_owned());
            }
        }
        bearer.map(Self::Bearer).or(basic.then_some(Self::Basic))
    }
}

/// Splits at the commas outside quotes, and takes the quotes off.
fn items(header: &str) -> Vec<String> {
    let mut items = Vec::new();
    let mut item = String::new();
    let mut quoted = false;
    let mut characters = header.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => quoted = !quoted,
            '\\' if quoted => item.extend(characters.next()),
            ',' if !quoted => items.push(std::mem::take(&mut item)),
            _ => item.push(character),
        }
    }
    items.push(item);
    items
}

/// Who logs in, and to what.
pub struct Login<'a> {
    pub host: &'a str,
    pub repository: &'a str,
    pub credential: Option<&'a Credential>,
    pub secure: bool,
    pub mirror: Option<&'a Url>,
}

impl Login<'_> {
    /// The value for `Authorization`, if there is one to give.
    pub async fn answer(&self, client: &Client<'_>, challenge: Challenge) -> Result<Option<String>, Fault> {
        let basic = self.credential.and_then(basic).map(|encoded| format!("Basic {encoded}"));
        let Challenge::Bearer(parameters) = challenge else { return Ok(basic) };
        let host = self.host;
        let realm = parameters.get("realm").and_then(|realm| urls::parse(realm));
        let mut url = realm.ok_or_else(|| Fault::Lasting(format!("{host} names no usable token service")))?;
        let refresh = self.credential.and_then(|it| it.identity_token.as_deref()).filter(|it| !it.is_empty());
        if self.secure && !urls::is_secure(&url) && (basic.is_some() || refresh.is_some()) {
            return Err(Fault::Lasting(format!(
                "{host} asks for credentials over plain HTTP; its token service must use HTTPS"
            )));
        }

        let usual_scope = format!("repository:{}:pull", self.repository);
        let scope = parameters.get("scope").unwrap_or(&usual_scope);
        let mut fields = Vec::new();
        fields.extend(parameters.get("service").map(|service| field("service", service)));
        let request = if let Some(token) = refresh {
            fields.extend([field("scope", scope), field("client_id", "brood")]);
            fields.extend([field("grant_type", "refresh_token"), field("refresh_token", token)]);
            let headers = vec![(CONTENT_TYPE, "application/x-www-form-urlencoded".into())];
            Request { url, headers, authorization: None, form: Some(fields.join("&")), mirror: self.mirror }
        } else {
            fields.extend(scope.split(' ').map(|scope| field("scope", scope)));
            if let Some(query) = url.query() {
                fields.insert(0, query.to_owned());
            }
            url.set_query(Some(&fields.join("&")));
            Request {
                url,
                headers: Vec::new(),
                authorization: basic.as_deref(),
                form: None,
                mirror: self.mirror,
            }
        };
        let mut reply = request.send(client).await?;
        if reply.status() != 200 {
            return Err(reply.refusal("the token service", host, secrets(self.credential)).await);
        }
        let json: Value = serde_json::from_slice(&reply.body(MAX_TOKEN_BODY).await?).unwrap_or_default();
        let token =
            ["token", "access_token"].iter().find_map(|key| json[key].as_str().filter(|it| !it.is_empty()));
        let token =
            token.ok_or_else(|| Fault::Lasting(format!("the token service of {host} sent no token")))?;
        Ok(Some(format!("Bearer {token}")))
    }
}

fn field(key: &str, value: &str) -> String {
    format!("{key}={}", utf8_percent_encode(value, RESERVED))
}

fn basic(Credential { username, password, .. }: &Credential) -> Option<String> {
    (!username.is_empty() || !password.is_empty())
        .then(|| BASE64_STANDARD.encode(format!("{username}:{password}")))
}

/// What must not be repeated, should a registry echo it.
pub fn secrets(credential: Option<&Credential>) -> Vec<String> {
    let Some(credential) = credential else { return Vec::new() };
    let plain = [Some(credential.password.clone()), credential.identity_token.clone(), basic(credential)];
    plain.into_iter().flatten().flat_map(|it| [utf8_percent_encode(&it, RESERVED).to_string(), it]).collect()
}
