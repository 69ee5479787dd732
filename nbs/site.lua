-- Pandoc filter: flags that print as typed, tables that a phone can stack, and alt text.

local function as_typed(code)
  local words = pandoc.Inlines({})
  -- A table needs its bars escaped, and Pandoc keeps the backslash.
  code.text = code.text:gsub("\\|", "|")
  if not quarto.doc.is_format("html") or not code.text:find("-", 1, true) then return code end
  -- A browser would break a line after any dash, so each word is a box of its own.
  for space, word in code.text:gmatch("(%s*)(%S+)") do
    local text = word:gsub("&", "&amp;"):gsub("<", "&lt;")
    words:insert(pandoc.RawInline("html", space .. '<span class="word">' .. text .. "</span>"))
  end
  return {pandoc.RawInline("html", "<code>"), pandoc.Span(words), pandoc.RawInline("html", "</code>")}
end

local function label(table)
  local header = table.head.rows[1]
  if not header or not quarto.doc.is_format("html") then return nil end
  local longest = 0
  for _, body in ipairs(table.bodies) do
    for _, row in ipairs(body.body) do
      longest = math.max(longest, #pandoc.utils.stringify(pandoc.Div(row.cells:map(function(cell)
        return pandoc.Div(cell.contents)
      end))))
      for column, cell in ipairs(row.cells) do
        cell.attr.attributes["data-label"] = pandoc.utils.stringify(header.cells[column].contents)
      end
    end
  end
  if longest > 50 then table.classes:insert("wide") end
  return table
end

local function describe(figure)
  return figure:walk({Image = function(image)
    image.attributes["fig-alt"] = image.attributes["fig-alt"] or pandoc.utils.stringify(figure.caption.long)
    return image
  end})
end

return {{Table = label, Figure = describe}, {Code = as_typed}}
