// The text differs from run to run, as a model's does. It is saved before it is sent.
const fs = require("fs"), { own, send } = require("./shop.cjs");
const any = (...choices) => choices[Math.floor(Math.random() * choices.length)];

if (!fs.existsSync(own("text"))) {
  fs.writeFileSync(own("draft"), `${any("Hi", "Hello")} Ada, ${any("your money is back", "we paid you back")}.`);
  fs.renameSync(own("draft"), own("text"));
}
send("/letters", { to: "ada", text: fs.readFileSync(own("text"), "utf8") }, { key: "letter-order-7" });
